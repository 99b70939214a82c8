"""Every rule and solver on states and weights, and the method's decisions, against SciPy."""

from functools import cache, partial

import jax
import numpy as np
import pytest
import reference as ref
from reference import GBP, IBP, MBP, assert_close, compiled, normal, random_weights

import moreau_compile as mc
from moreau_compile.rules import RULES

NET = """
    inputs: {x: {shape: [2]}, y: {shape: [2]}}
    alpha: 0.4
    nodes:
      - {name: first, op: dense, features: 3, from: x}
      - {name: second, op: dense, features: 2, activation: tanh, rules: {states: $rule, weights: $rule}}
    objective: {op: squared_error, target: y, rule: $rule, reduction: $reduction}
"""
SOLVERS = [{"solver": name} for name in ("auto", "gd", "cg", "newton", "lbfgs")]
LITERAL = {"solver": "gd", "step_size": 0.6, "iterations": 3}
FAMILIES = {"mbp": {"rule": "mbp", "scale": 1.5}, "ibp": {"rule": "ibp", "damping": 0.7}}


def net_by_scipy(weights, batch, rule, share):
    tape = ref.Tape(weights, 0.4)
    for x, y in zip(batch["x"], batch["y"], strict=True):
        hidden = tape.node(ref.dense, x, owner="first")
        output = tape.node(ref.dense_tanh, hidden, owner="second", states=rule, weights=rule)
        tape.term(ref.squared_error, output, y, rule=rule)
    return tape.finish(share)


@cache
def net(family, reduction="mean"):
    return compiled(NET, rule=FAMILIES[family], reduction=reduction)


@pytest.mark.parametrize("solver", [*SOLVERS, LITERAL], ids=lambda solver: "-".join(map(str, solver.values())))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_solver_finds_the_subproblems_minimiser(family, solver):
    rule = FAMILIES[family] | solver
    program = net(family) if solver["solver"] == "auto" else compiled(NET, rule=rule, reduction="mean")
    weights, batch = random_weights(program), normal(1, x=(4, 2), y=(4, 2))
    assert_close(program.value_and_directions(weights, batch), net_by_scipy(weights, batch, rule, 1 / 4))


# For each rule, its settings and its answer for φ(z) = z·matrix. A new rule is one row.
AFFINE = {
    "gbp": ({}, lambda matrix, costate: matrix @ costate),
    "mbp": ({"scale": 3}, lambda matrix, costate: matrix @ costate),
    "ibp": (
        {"damping": 2},
        lambda matrix, costate: np.linalg.solve(matrix @ matrix.T + 2 * np.eye(3), matrix @ costate),
    ),
}


@pytest.mark.parametrize(
    "name", [name for name, kind in RULES.items() if kind.__module__.startswith("moreau_compile.")]
)
def test_every_rule_has_its_closed_form_on_an_affine_function(name):
    settings, expected = AFFINE[name]
    matrix, costate, point = normal(0, matrix=(3, 2), costate=(2,), point=(3,)).values()
    found, _ = RULES[name](**settings).solve(mc.Block(lambda z: z @ matrix, point, costate))
    assert_close(found, expected(matrix, costate))


@pytest.mark.parametrize("family", FAMILIES)
def test_one_gradient_step_of_length_one_is_gbp(family):
    rule = FAMILIES[family] | {"solver": "gd", "step_size": 1, "iterations": 1}
    program = compiled(NET, rule=rule, reduction="mean")
    weights, batch = random_weights(program), normal(1, x=(4, 2), y=(4, 2))
    assert_close(program.value_and_directions(weights, batch), net_by_scipy(weights, batch, GBP, 1 / 4), 1e-12)


def test_mbp_at_a_vanishing_scale_is_gbp():
    program = net("mbp")
    weights, batch = random_weights(program), normal(1, x=(4, 2), y=(4, 2))
    settings = {name: 1e-13 for name in program.settings if name.endswith(".scale")}
    found = program.value_and_directions(weights, batch, settings=settings)
    assert_close(found, net_by_scipy(weights, batch, GBP, 1 / 4), 1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_repeating_a_batch_changes_nothing(family):
    weights, batch = random_weights(net(family)), normal(1, x=(2, 2), y=(2, 2))
    twice = {name: np.tile(rows, (2, 1)) for name, rows in batch.items()}
    assert_close(net(family).value_and_directions(weights, twice), net_by_scipy(weights, batch, FAMILIES[family], 0.5))


def test_a_sum_averages_nothing():
    program = net("ibp", "sum")
    weights, batch = random_weights(program), normal(1, x=(4, 2), y=(4, 2))
    assert_close(program.value_and_directions(weights, batch), net_by_scipy(weights, batch, FAMILIES["ibp"], 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_rows_count_nowhere_whatever_they_hold(family):
    weights, batch = random_weights(net(family)), normal(1, x=(4, 2), y=(4, 2))
    real = np.array([False, True, False, True])
    expected = net_by_scipy(weights, {name: rows[real] for name, rows in batch.items()}, FAMILIES[family], 0.5)
    batch["x"][0], batch["y"][2] = np.nan, np.inf
    assert_close(net(family).value_and_directions(weights, batch, mask=real), expected)
    nothing = net(family).value_and_directions(weights, normal(1, x=(4, 2), y=(4, 2)), mask=np.zeros(4, bool))
    assert not ref.ravel(nothing).any()


def test_a_solver_at_its_cap_reports_its_true_residual():
    spec = """
        inputs: {x: {shape: [3]}}
        nodes: [{name: wave, op: expr, expr: sin(a * x), weights: {a: {shape: [3]}}, rules: {weights: $rule}}]
        objective: {op: expr, expr: x}
    """
    program = compiled(spec, rule={"rule": "mbp", "iterations": 1})
    weights, batch = random_weights(program), normal(2, x=(1, 3))
    result = program.apply(weights, batch)
    a, (x,), move = weights["wave"]["a"], batch["x"], np.asarray(result.directions["wave"]["a"])
    residual = np.linalg.norm(move - x * np.cos((a - move) * x)) / np.linalg.norm(x * np.cos(a * x))
    assert result.reports["wave.weights"].iterations == 1
    assert result.reports["wave.weights"].residual == pytest.approx(residual)


def test_each_term_starts_its_own_costate_and_a_penalty_adds_to_its_weights():
    spec = """
        inputs: {x: {shape: [2]}, y: {shape: [2]}}
        alpha: 0.7
        rules: {states: ibp, weights: ibp}
        nodes:
          - {name: first, op: dense, features: 2, from: x}
          - {name: fixed, op: dense, features: 2, frozen: true}
          - {name: last, op: dense, features: 2}
        objective:
          - {op: squared_error, from: last, target: y, rule: mbp, coefficient: 2}
          - {op: squared_error, from: [first, last], rule: mbp, coefficient: 0.5}
          - {op: expr, expr: sin(x), from: first}
          - {op: squared_error, from: first.kernel, rule: mbp, coefficient: 0.3}
          - {op: expr, expr: x**4, from: last.bias}
          - {op: squared_error, from: fixed.kernel}
    """
    program = compiled(spec)
    weights, batch = random_weights(program), normal(1, x=(3, 2), y=(3, 2))
    tape = ref.Tape(weights, 0.7, frozen=["fixed"])
    layer = partial(tape.node, ref.dense, states=IBP, weights=IBP)
    for x, y in zip(*batch.values(), strict=True):
        first = layer(x, owner="first")
        last = layer(layer(first, owner="fixed"), owner="last")
        tape.term(lambda a, b: 2 * ref.squared_error(a, b), last, y, rule=MBP)
        tape.term(lambda a, b: 0.5 * ref.squared_error(a, b), first, last, rule=MBP)
        tape.term(np.sin, first)
    tape.penalty(lambda kernel: 0.3 * ref.squared_error(kernel), "first", "kernel", MBP)
    tape.penalty(lambda bias: bias**4, "last", "bias")
    tape.penalty(ref.squared_error, "fixed", "kernel")
    assert_close(program.value_and_directions(weights, batch), tape.finish(1 / 3))


def test_wiring_and_the_objective_ignore_the_default_rules_and_a_nodes_rule_replaces_them_whole():
    spec = """
        inputs: {x: {shape: [2, 2, 1]}}
        rules: {states: {rule: ibp, damping: 3}, weights: {rule: ibp, damping: 3}}
        nodes:
          - {name: shift, op: position, rules: {weights: ibp}}
          - {op: transpose, axes: [0, 1, 2]}
          - {op: max_pool, size: 1}
          - {op: avg_pool, size: 1}
          - {op: dropout, probability: 0}
          - {op: reshape, shape: [2, 2]}
          - {op: flatten}
          - {op: concat}
          - {name: all, op: slice, stop: 4}
          - {op: add, from: [all, all]}
          - {op: flatten, rules: {states: ibp}}
        objective: {op: squared_error}
    """
    x = normal(0, x=(1, 2, 2, 1))["x"]
    _, directions = compiled(spec).value_and_directions({"shift": {"table": np.zeros((2, 2, 1))}}, {"x": x})
    # The sum doubles the value and the co-state. Each ibp of an identity divides by 1 + 0.5.
    assert_close(directions["shift"]["table"], 4 * x[0] / 1.5**2)


@pytest.mark.parametrize("rule", [{"rule": "mbp", "scale": 0.5}, IBP], ids=["mbp", "ibp"])
def test_batch_norm_has_one_joint_subproblem_over_the_real_rows(rule):
    spec = """
        inputs: {x: {shape: [2]}, y: {shape: [2]}}
        alpha: 0.2
        nodes:
          - {name: first, op: dense, features: 2, activation: tanh, from: x}
          - {name: norm, op: batch_norm, momentum: 0.75, rules: {states: $rule, weights: $rule}}
        objective: {op: squared_error, target: y}
    """
    program = compiled(spec, rule=rule)
    weights, batch = random_weights(program), normal(3, x=(6, 2), y=(6, 2))
    result = program.apply(weights, batch, mask=np.arange(6) > 0)
    tape = ref.Tape(weights, 0.2)
    hidden = tape.node(ref.dense_tanh, batch["x"][1:], owner="first")
    output = tape.node(partial(ref.normalised, axis=0), hidden, owner="norm", states=rule, weights=rule)
    tape.term(ref.squared_error, output, batch["y"][1:])
    assert_close(result[:2], tape.finish(1 / 5))
    averages = {"mean": hidden.array.mean(0) / 4, "variance": 0.75 + hidden.array.var(0) / 4}
    assert_close(result.buffers, {"norm": averages})
    centred = (hidden.array - averages["mean"]) / np.sqrt(averages["variance"] + 1e-5)
    evaluated = program.forward(weights, {"x": batch["x"][1:]}, buffers=result.buffers)
    assert_close(evaluated, centred * weights["norm"]["scale"] + weights["norm"]["bias"])


def test_every_inner_iteration_sees_the_steps_one_dropout_mask():
    spec = """
        inputs: {x: {shape: [200]}}
        nodes: [{op: position}, {op: dropout, probability: 0.75, rules: {states: {rule: ibp, solver: lbfgs}}}]
        objective: {op: expr, expr: x}
    """
    program, weights = compiled(spec), {"position": {"table": np.zeros(200)}}
    masks = []
    for seed in (0, 1):
        loss, directions = program.value_and_directions(weights, {"x": np.ones((1, 200))}, key=jax.random.key(seed))
        masks.append(kept := np.asarray(directions["position"]["table"]) != 0)
        assert loss == 4 * kept.sum() and 30 < kept.sum() < 70
        assert_close(directions["position"]["table"], kept * 4 / (4**2 + 0.5))
    assert (masks[0] != masks[1]).any()


@pytest.mark.parametrize(
    ("node", "block"),
    [
        ("expr: x**2, rules: {states: mbp}", "states"),
        ("expr: exp(x), rules: {states: {rule: mbp, solver: newton}}", "states"),
        ("expr: x + exp(a), weights: {a: {}}, rules: {weights: {rule: mbp, solver: cg}}", "weights"),
        ("expr: x + a**2, weights: {a: {}}, rules: {weights: {rule: mbp, solver: gd}}", "weights"),
    ],
)
def test_an_unbounded_subproblem_stops_the_run_and_names_the_node(node, block):
    spec = f"""
        inputs: {{x: {{shape: [2]}}}}
        alpha: 3
        nodes: [{{op: position}}, {{name: steep, op: expr, {node}}}]
        objective: {{op: expr, expr: -x}}
    """
    program = compiled(spec)
    weights, batch = random_weights(program), normal(0, x=(2, 2))
    with pytest.raises(mc.RunError, match=f"{block} subproblem of node 'steep' has no minimiser.*`scale` or alpha"):
        program.value_and_directions(weights, batch)


def test_renormalize_gives_each_example_the_norm_of_its_incoming_costate():
    spec = """
        inputs: {x: {shape: [2]}, pull: {shape: [3]}}
        nodes: [{op: position, from: x}, {op: dense, features: 3, rules: {states: $rule}}]
        objective: {op: expr, expr: pull * x}
    """
    rule = IBP | {"renormalize": True}
    program = compiled(spec, rule=rule)
    weights, batch = random_weights(program), normal(0, x=(3, 2), pull=(3, 3))
    batch["pull"][1] = 0
    tape = ref.Tape(weights)
    for x, pull in zip(*batch.values(), strict=True):
        output = tape.node(ref.dense, tape.node(ref.shifted, x, owner="position"), owner="dense", states=rule)
        tape.term(np.multiply, output, pull)
    assert_close(program.value_and_directions(weights, batch), tape.finish(1 / 3))


def test_factored_inverts_the_activation_and_then_the_kernel():
    spec = """
        inputs: {x: {shape: [3, 2]}}
        rules: {states: {rule: ibp, solver: factored, damping: 0.3, epsilon: 0.05}}
        nodes:
          - {name: cell, op: rnn, features: 3}
          - {name: head, op: dense, features: 2, activation: tanh}
        objective: {op: squared_error}
    """
    program = compiled(spec)
    weights, batch = random_weights(program), normal(0, x=(2, 3, 2))

    def factored(kernel, output):
        slope = 1 - output**2
        inverse = np.linalg.solve(kernel @ kernel.T + 0.3 * np.eye(len(kernel)), kernel)
        return lambda costate: inverse @ (costate * slope / (slope**2 + 0.05))

    tape, cell, head = ref.Tape(weights), weights["cell"], weights["head"]
    for sequence in batch["x"]:
        state = ref.Value(np.zeros(3))
        for x in sequence:
            rule = factored(cell["kernel"], ref.rnn_cell(cell, state.array, x))
            state = tape.node(ref.rnn_cell, state, x, owner="cell", states=rule)
        rule = factored(head["kernel"], ref.dense_tanh(head, state.array))
        tape.term(ref.squared_error, tape.node(ref.dense_tanh, state, owner="head", states=rule))
    assert_close(program.value_and_directions(weights, batch), tape.finish(1 / 2))
