"""Specs that several test files share."""

import pytest

import moreau_compile as mc

MLP = """\
name: mlp
constants: {width: 6}
inputs:
  image: {shape: [2, 2]}
  label: {dtype: int}
rules:
  states: gbp
  weights: {rule: ibp, damping: 1.0}
nodes:
  - {op: flatten, from: image}
  - {name: hidden, op: dense, features: width}
  - {op: relu, rules: {states: mbp}}
  - {name: logits, op: dense, features: 3}
objective: {op: cross_entropy, target: label, rule: gbp, reduction: mean}
alpha: 1/2
oracle: backprop
data: {source: idx, path: images, standardize: true}
optimizer: {name: sgd, learning_rate: 1e-3, momentum: 0.9}
train: {epochs: 4, batch_size: 250, seed: 0}
"""

PENDULUM = """\
name: pendulum
dtype: float64
constants: {g: 10, friction: 0.01}
nodes:
  - name: swing
    op: ode
    length: 100
    dt: 0.02
    start: {theta: 0, omega: 0}
    controls: {torque: {init: 0, bounds: [-.inf, 2]}}
    derivatives:
      theta: omega
      omega: -g * sin(theta) - friction * omega + torque
    running_cost: 1e-6 * torque**2
objective: {op: expr, expr: "(theta - pi)**2 + 0.1 * omega**2"}
oracle: dual
alpha: auto
train: {steps: 30}
"""

SCAN = """\
inputs:
  series: {shape: [5, 2], mask: real}
  real: {shape: 5, dtype: bool}
  y: {shape: [3]}
nodes:
  - {op: dense, features: 2}
  - name: loop
    op: scan
    along: dense
    carry_shape: 3
    body:
      - {op: concat, from: [carry, dense]}
      - {op: dense, features: 3, init: orthogonal}
      - tanh
objective:
  - {op: squared_error, target: y}
  - {name: decay, op: expr, from: dense.kernel, expr: sum(kernel**2), coefficient: 1/500}
optimizer: {name: adam, learning_rate: {schedule: linear, start: 0.1, end: 0}}
"""

RESIDUAL = """\
inputs: {x: {shape: 4}, y: {shape: 4}}
blocks:
  residual:
    parameters: {width: , hidden: 2 * $width}
    nodes:
      - {name: up, op: dense, features: $hidden}
      - relu
      - {name: down, op: dense, features: $width}
      - {name: sum, op: add, from: [input, down]}
nodes:
  - {name: stage, op: residual, width: 4, repeat: 2}
  - {name: head, op: dense, features: 4}
objective: {op: squared_error, target: y}
"""

SAMPLES = {"mlp": MLP, "pendulum": PENDULUM, "scan": SCAN, "residual": RESIDUAL}


def edited(text, *changes):
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new, 1)
    return text


def faults_of(text, overrides=None):
    with pytest.raises(mc.SpecError) as caught:
        mc.loads(text, overrides)
    return str(caught.value).splitlines()


def assert_one_fault(text, place, cause, remedy, overrides=None):
    with pytest.raises(mc.SpecError) as caught:
        mc.loads(text, overrides)
    (fault,) = caught.value.faults
    assert fault.place == (f"<spec>:{place}" if isinstance(place, int) else place), fault
    assert cause in fault.cause and remedy in fault.remedy, fault
    assert str(caught.value) == f"{fault.place}: {fault.cause}; {fault.remedy}"


def assert_same_graph(first, second):
    one, other = first.to_networkx(), second.to_networkx()
    assert dict(one.nodes(data=True)) == dict(other.nodes(data=True))
    assert set(one.edges) == set(other.edges)
    assert (first.method, first.sections, first.last) == (second.method, second.sections, second.last)


def op_of(graph, name):
    return graph.to_networkx().nodes[name]["op"]


def node_of(graph, name):
    return graph.to_networkx().nodes[name]["declaration"]
