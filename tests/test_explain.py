"""`explain` speaks of the nodes as they were written, and says where a rule is idle or slow."""

import builtins
import re

import pytest

import moreau_compile as mc

SPEC = """
    inputs: {series: {shape: [5, 2]}}
    nodes: [{name: first, op: position}, identity]
    objective: {op: squared_error}
"""
ODE = {"op": "ode", "dt": 1, "length": 3, "weights": {"a": {}}, "start": {"s": "a"}, "derivatives": {"s": "a * sum(x)"}}
DENSE = {"op": "dense", "features": 2}


def explained(node, **overrides):
    text = mc.compile(mc.loads(SPEC, {"nodes.1": {"name": "node", **node}, **overrides})).explain()
    return text, " ".join(text.split())


@pytest.mark.parametrize("oracle", ["backprop", "dual"])
@pytest.mark.parametrize(
    ("node", "expected"),
    [
        *(({"op": op, "features": 3}, [("node", op)]) for op in ("rnn", "gru", "lstm")),
        (ODE | {"running_cost": "s**2"}, [("node.start", "ode"), ("node", "ode"), ("node.running_cost", "ode")]),
        (
            {"op": "scan", "length": 2, "carry_shape": 3, "body": [{"op": "gru", "features": 3, "from": "first"}]},
            [("node.gru", "gru")],
        ),
    ],
)
def test_a_short_form_shows_the_op_that_was_written(node, expected, oracle):
    text, _ = explained(node, oracle=oracle)
    assert re.findall(r"^(node\S*) +(\S+) +\(", text, re.MULTILINE) == expected


@pytest.mark.parametrize(
    ("node", "overrides", "message"),
    [
        (DENSE, {"rules.weights": "mbp"}, "mbp has no effect: φ is affine"),
        (DENSE, {"nodes.first.rules.states": "ibp"}, "ibp has no effect: no trainable weight"),
        (DENSE, {"rules.weights": {"rule": "ibp", "refresh": 5}}, "refresh has no effect here"),
        ({"op": "tanh"}, {"rules.states": {"rule": "ibp", "solver": "factored"}}, "factored has no effect here"),
        (DENSE, {"rules.weights": "ibp", "oracle": "dual"}, "Node rules have no effect"),
        ({"op": "softmax"}, {"rules.states": "ibp"}, "the generic solve, which is slow"),
    ],
)
def test_an_idle_or_slow_rule_is_pointed_out(node, overrides, message):
    assert message in explained(node, **overrides)[1]


def test_rules_that_take_a_shortcut_draw_no_warning():
    rules = {"states": {"rule": "ibp", "solver": "factored"}, "weights": {"rule": "ibp", "refresh": 5}}
    _, words = explained(DENSE | {"rules": rules})
    assert "kept inverse" in words and "no effect" not in words and "slow" not in words


def test_table_is_returned_in_jupyter(monkeypatch):
    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    assert "node dense (5, 2)" in explained(DENSE)[1]


def test_no_cost_is_claimed_for_a_users_own_rule():
    class Own(mc.Rule):
        pass

    graph = mc.Graph(weights=Own())
    graph.add(mc.ops.Dense(features=2), graph.input("x", 2))
    graph.objective(mc.ops.SquaredError())
    (line,) = [line for line in mc.compile(graph).explain().splitlines() if "Own" in line]
    assert "own solve" in line and "×" not in line
