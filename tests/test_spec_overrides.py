"""Overrides by dotted keys."""

import pytest
from spec_samples import MLP, PENDULUM, RESIDUAL, SCAN, assert_one_fault, assert_same_graph, edited, op_of

import moreau_compile as mc
from moreau_compile.spec.overrides import parse_override


@pytest.mark.parametrize(
    ("text", "assignment", "old", "new"),
    [
        (MLP, "optimizer.learning_rate=2e-3", "1e-3", "0.002"),
        (MLP, "train.seed=010", "seed: 0", "seed: 10"),
        (MLP, "train.steps=7", "epochs: 4", "steps: 7"),
        (MLP, "constants.width=9", "width: 6", "width: 9"),
        (MLP, "nodes.hidden.features=2 * width", "features: width", "features: 12"),
        (MLP, "nodes.1.features=8", "features: width", "features: 8"),
        (MLP, "nodes.-1.features=8", "features: 3", "features: 8"),
        (MLP, "nodes.relu.rules.states.scale=2", "states: mbp", "states: {rule: mbp, scale: 2}"),
        (MLP, "nodes.logits.rules.weights.damping=2", "3}", "3, rules: {weights: {rule: ibp, damping: 2}}}"),
        (MLP, "rules.weights={rule: mbp, scale: 3}", "ibp, damping: 1.0", "mbp, scale: 3"),
        (MLP, "inputs.image.shape=[3, 3]", "[2, 2]", "[3, 3]"),
        (MLP, "inputs.image.shape.0=3", "[2, 2]", "[3, 2]"),
        (MLP, "objective.rule=mbp", "rule: gbp", "rule: mbp"),
        (MLP, "objective.0.rule=mbp", "rule: gbp", "rule: mbp"),
        (PENDULUM, "oracle.iterations=5", "oracle: dual", "oracle: {name: dual, iterations: 5}"),
        (PENDULUM, "nodes.swing.running_cost=max(torque, 0)", "1e-6 * torque**2", "max(torque, 0)"),
        (SCAN, "nodes.loop.body.dense_2.bias=false", "init: orthogonal", "init: orthogonal, bias: false"),
        (SCAN, "nodes.loop.dense_2.init.scale=2", "init: orthogonal", "init: {name: orthogonal, scale: 2}"),
        (SCAN, "nodes.loop.tanh.rules.states=mbp", "- tanh", "- {op: tanh, rules: {states: mbp}}"),
        (SCAN, "objective.decay.coefficient=0", "1/500", "0"),
        (RESIDUAL, "nodes.stage.repeat=3", "repeat: 2", "repeat: 3"),
        (RESIDUAL, "blocks.residual.nodes.up.bias=no", "$hidden}", "$hidden, bias: false}"),
    ],
    ids=lambda value: value if "=" in value else "",
)
def test_an_override_equals_an_edit(text, assignment, old, new):
    assert_same_graph(mc.loads(text, dict([parse_override(assignment)])), mc.loads(edited(text, old, new)))


def test_python_values():
    overrides = {"rules.weights": mc.MBP(scale=3), "inputs.image": {"shape": (3, 3)}, "alpha": 2, "data": None}
    text = edited(MLP, "ibp, damping: 1.0", "mbp, scale: 3", "[2, 2]", "[3, 3]", "1/2", "2", "data:", "x-data:")
    assert_same_graph(mc.loads(MLP, overrides), mc.loads(text))


def test_an_alias_is_not_shared():
    text = """
        inputs: {x: {shape: 3}}
        nodes: [&layer {op: dense, features: 2, init: {name: normal}}, *layer]
        objective: {op: expr, expr: sum(x)}
    """
    graph = mc.loads(text, {"nodes.dense.init.scale": 5, "nodes.dense_2.features": 7})
    ops = [op_of(graph, name) for name in ("dense", "dense_2")]
    assert [(op.features, op.init.scale) for op in ops] == [(2, 5), (7, 1)]


def test_one_node_of_an_expanded_block():
    graph = mc.loads(RESIDUAL, {"nodes.stage/2/up.features": 3})
    assert [op_of(graph, f"stage/{n}/up").features for n in (1, 2)] == [8, 3]


@pytest.mark.parametrize(
    ("key", "value", "cause", "remedy"),
    [
        ("nodes.hiden.features", 3, "nothing in `nodes` is named 'hiden'", "'hidden'"),
        ("nodes.9.features", 3, "no position '9'", "from 0 to 3"),
        ("nodes.hidden.features", 0, "out of range", "from 1 to"),
        ("trian.epochs", 2, "unknown key 'trian'", "'train'"),
        ("optimizer.learnig_rate", 1, "unknown key 'learnig_rate'", "'learning_rate'"),
        ("train..epochs", 1, "empty", "single dots"),
    ],
)
def test_a_bad_override_is_named(key, value, cause, remedy):
    assert_one_fault(MLP, f"--set {key}", cause, remedy, {key: value})


def test_parse_override():
    assert parse_override("a.b = [1e-3, {c: on}, null, 'x=y']") == ("a.b", ["1e-3", {"c": "on"}, None, "x=y"])
    for text, message in [("alpha", "write key=value"), ("=1", "write key=value"), ("a=[1", "--set a: .*valid YAML")]:
        with pytest.raises(mc.SpecError, match=message):
            parse_override(text)


def test_an_override_reaches_a_block_use_with_a_slash_in_its_name():
    text = """
        inputs: {x: {shape: [2]}}
        blocks: {unit: {parameters: {width: 2}, nodes: [{op: dense, features: $width}]}}
        nodes: [{op: scan, length: 2, body: [{name: b/0, op: unit}]}, {name: a/0, op: unit}]
        objective: squared_error
    """
    overrides = {"nodes.a/0/dense.bias": False, "nodes.a/0.width": 5, "nodes.scan.b/0.frozen": True}
    graph = mc.loads(text, overrides)
    assert {name: leaf.shape for name, leaf in graph.weight_shapes()["a/0/dense"].items()} == {"kernel": (2, 5)}
    assert graph.placed["scan"].body.placed["b/0/dense"].declaration.frozen
