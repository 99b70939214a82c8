"""Each shortcut against the generic solver and against SciPy. A new shortcut is one row of `SHORTCUTS`."""

import jax
import numpy as np
import pytest
import reference as ref
from reference import GBP, assert_close, compiled, random_weights
from scipy import optimize
from test_ops import ROWS, Row, batch_for, conv, probe, record

import moreau_compile as mc
from moreau_compile.compiler.states import STATES
from moreau_compile.compiler.weights import WEIGHTS
from moreau_compile.ops.activations import Activation

MBP, IBP = {"rule": "mbp", "scale": 0.7}, {"rule": "ibp", "damping": 0.8}
ALPHA = 0.3

# The op's row in test_ops, its states rule, its weights rule and the batch size.
SHORTCUTS = [
    ("dense", MBP, MBP, 3),
    ("dense", IBP, IBP, 2),
    ("dense-wide", IBP, IBP, 4),
    ("dense-tanh", MBP, IBP, 2),
    ("dense-tanh", IBP, MBP, 3),
    ("dense-narrowing", IBP, IBP, 2),
    ("conv-valid", GBP, MBP, 2),
    ("conv", IBP, IBP, 2),
    ("conv-strided", MBP, IBP, 2),
    ("conv-padded", GBP, IBP, 2),
    ("embedding", GBP, IBP, 3),
    ("position", IBP, IBP, 3),
    ("expr-affine", IBP, MBP, 3),
    ("expr-affine", GBP, IBP, 2),
    ("expr", IBP, GBP, 2),
    ("attention", GBP, IBP, 1),
    ("layer_norm", GBP, IBP, 2),
    ("avg_pool", IBP, GBP, 1),
    ("add", IBP, GBP, 2),
    ("gru", GBP, GBP, 2),
    ("gelu", MBP, GBP, 2),
    ("tanh", IBP, GBP, 2),
    ("leaky_relu", IBP, GBP, 2),
    ("max_pool-one", MBP, GBP, 1),
    ("max_pool-one", IBP, GBP, 1),
    ("binary_cross_entropy", MBP, GBP, 3),
]


def test_every_shortcut_is_chosen_in_some_row():
    plans = (probe(ROWS[name], *rules).lowering.plan(examples) for name, *rules, examples in SHORTCUTS)
    chosen = {strategy for plan in plans for _, strategy in plan.choices}
    assert [row.reason for row in (*STATES, *WEIGHTS) if row.shortcut and row not in chosen] == []


@pytest.mark.parametrize(
    ("name", "states", "weights", "examples"),
    SHORTCUTS,
    ids=[f"{name}-{states['rule']}-{weights['rule']}" for name, states, weights, _ in SHORTCUTS],
)
def test_a_shortcut_changes_no_answer(name, states, weights, examples):
    row = ROWS[name]
    program, generic = (probe(row, states, weights, ALPHA, shortcuts) for shortcuts in (True, False))
    own, batch = random_weights(program), batch_for(row, examples)
    expected = record(row, own, batch, ALPHA, states=states, weights=weights)[0].finish(1 / examples)
    assert_close(program.value_and_directions(own, batch), expected)
    assert_close(generic.value_and_directions(own, batch), expected)


@pytest.mark.parametrize(
    ("name", "solver"), [("dense-tanh", "gd"), ("dense-narrowing", "newton"), ("rnn", "cg"), ("conv-valid", "lbfgs")]
)
def test_a_shortcut_changes_no_iterate_of_a_named_solver(name, solver):
    row, early = ROWS[name], {"solver": solver, "iterations": 2}
    program, generic = (probe(row, MBP | early, IBP | early, ALPHA, shortcuts) for shortcuts in (True, False))
    own, batch = random_weights(program), batch_for(row)
    assert_close(program.value_and_directions(own, batch), jax.device_get(generic.value_and_directions(own, batch)))


def convolution_case(seed):
    """A random window, and a batch large enough for the Gram matrix of patches to be the smaller side."""
    generator = np.random.default_rng(seed)
    size, stride = generator.integers(1, 5, 2).tolist(), generator.choice([1, 1, 2, 3], 2).tolist()
    sides, padding = generator.integers(size, 8).tolist(), ["same", "valid", 1, 2][seed % 4]
    needed = [
        max((-(-side // step) - 1) * step + span - side, 0)
        for side, span, step in zip(sides, size, stride, strict=True)
    ]
    pads = {"same": [(n // 2, n - n // 2) for n in needed], "valid": [(0, 0)] * 2}.get(padding, [(padding,) * 2] * 2)
    entry = f"op: conv, features: 1, kernel_size: {size}, stride: {stride}, padding: {padding}, bias: {seed % 3 > 0}"
    return Row(entry, conv(stride, pads), ((*sides, 1 + seed % 2),))


@pytest.mark.parametrize("seed", range(6))
def test_ibp_on_a_convolution_of_any_geometry_solves_its_normal_equations(seed):
    row = convolution_case(seed)
    program = probe(row, weights=IBP)
    own, batch = random_weights(program), batch_for(row, 24)
    real, images = np.arange(24) > 1, batch["data0"][2:] + own["in0"]["table"]
    flat, unflatten = ref.flatten(own["node"])
    design = np.array([[row.function(unflatten(axis), image) for image in images] for axis in np.eye(len(flat))])
    design = design.reshape(len(flat), -1)
    expected = np.linalg.solve(design @ design.T / 22 + 0.8 * np.eye(len(flat)), design @ np.cos(flat @ design) / 22)
    loss, directions = program.value_and_directions(own, batch, mask=real)
    assert_close((loss, directions["node"]), (np.sin(flat @ design).sum() / 22, unflatten(expected)))


def test_a_refresh_at_every_step_is_the_exact_rule():
    row = ROWS["dense"]
    program, buffers = probe(row, weights=IBP | {"refresh": 1}), None
    own = random_weights(program)
    for step in range(3):
        batch = ref.normal(step, data0=(3, 4))
        loss, directions, buffers, _ = program.apply(own, batch, buffers=buffers or program.init_buffers())
        assert_close((loss, directions), record(row, own, batch, weights=IBP)[0].finish(1 / 3))


def test_refresh_keeps_its_inverse_between_renewals_and_is_exact_on_a_steady_batch():
    spec = """
        inputs: {x: {shape: [2]}}
        nodes: [{op: dense, features: 1, bias: false, rules: {weights: {rule: ibp, refresh: 8}}}]
        objective: {op: expr, expr: x}
    """
    program = compiled(spec)
    own, (steady, changed) = random_weights(program), ref.normal(0, steady=(10, 2), changed=(10, 2)).values()
    buffers = program.init_buffers()
    for step in range(17):
        x, known = changed if step > 8 else steady, changed if step == 16 else steady
        _, directions, buffers, _ = program.apply(own, {"x": x}, buffers=buffers)
        expected = np.linalg.solve(known.T @ known / 10 + 0.5 * np.eye(2), x.mean(0))
        if step < 16:
            assert_close(directions["dense"]["kernel"][:, 0], expected)
    # The renewed estimate blends recent batches, so it has moved most of the way to the new one.
    stale = np.linalg.solve(steady.T @ steady / 10 + 0.5 * np.eye(2), changed.mean(0))
    assert np.linalg.norm(directions["dense"]["kernel"][:, 0] - expected) < 0.5 * np.linalg.norm(stale - expected)


@pytest.mark.parametrize("rule", [MBP, IBP], ids=["mbp", "ibp"])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_an_iteration_on_a_hard_subproblem_ends_no_worse_than_zero(activation, rule):
    spec = """
        inputs: {x: {shape: [3]}, pull: {shape: [4]}}
        nodes: [{op: dense, features: 4, from: x, activation: $activation, rules: {weights: $rule}}]
        objective: {op: expr, expr: pull * x}
    """
    program, scale, inverts = compiled(spec, activation=activation, rule=rule), rule.get("scale", 1), rule is IBP
    for seed in range(10):
        weights, batch = random_weights(program, seed, 2), ref.normal(seed, x=(5, 3), pull=(5, 4))
        batch["pull"] *= 30
        own, move = weights["dense"], jax.device_get(program.value_and_directions(weights, batch)[1]["dense"])
        moved = {name: own[name] - scale * move[name] for name in own}
        after, before = (ROWS[activation].function(None, ref.dense(at, batch["x"])) for at in (moved, own))
        change = (after - before) / scale
        ridge = rule.get("damping", 1) * np.sum(ref.ravel(move) ** 2) / 2
        assert np.sum(change * (batch["pull"] + inverts * change / 2)) / 5 + ridge < 0


def solved_at(entry, rule, points, costates, dtype="float64"):
    """BP(op)(points, costates), read off a graph whose objective is linear."""
    spec = f"""
        inputs: {{z: {{shape: $shape}}, pull: {{shape: $pulled}}}}
        nodes: [{{op: position, from: z}}, {{name: node, {entry}, rules: {{states: $rule}}}}]
        objective: {{op: expr, expr: pull * x}}
    """
    program = compiled(spec, dtype=dtype, shape=points.shape, pulled=costates.shape, rule=rule)
    weights = {"position": {"table": np.zeros_like(points)}}
    _, directions = program.value_and_directions(weights, {"z": points[None], "pull": costates[None]})
    return np.asarray(directions["position"]["table"], float)


ELEMENTWISE = [
    name
    for name, kind in mc.ops.OPS.items()
    if issubclass(kind, Activation) and kind.__module__.startswith("moreau_compile.")
]


@pytest.mark.parametrize("rule", [{"rule": "mbp", "scale": 2.0}, {"rule": "ibp", "damping": 0.05}], ids=["mbp", "ibp"])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_answer_is_the_global_minimiser(name, rule):
    row, generator = ROWS[name], np.random.default_rng(0)
    points = np.append(generator.normal(size=146) * 3.5, [0, 0, 1, 6])
    costates = generator.normal(size=150) * 10 ** generator.uniform(-1, 0.8, 150)
    scale, ridge, inverts = rule.get("scale", 1), rule.get("damping", 1), rule["rule"] == "ibp"

    def cost(moves):
        change = (row.function(None, points - scale * moves) - row.function(None, points)) / scale
        return costates * change + inverts * change**2 / 2 + ridge * moves**2 / 2

    # No minimiser lies further out: the ridge alone would cost more than the data term can repay.
    grid = np.linspace(-1, 1, 4001)[:, None] * np.abs(costates) * (ridge**-0.5 if inverts else 1.2)
    excess = cost(solved_at(row.entry, rule, points, costates)) - cost(grid).min(0)
    assert excess.max() < 1e-12, (points[excess.argmax()], costates[excess.argmax()])


def test_of_two_equally_good_moves_the_smaller_wins():
    # At z = −1 with λ = −2, staying put and crossing the kink to y = −2 both cost nothing.
    moves = solved_at("op: relu", "mbp", np.array([-1.0, -1.0]), np.array([-2.0, -2.001]))
    assert moves.tolist() == [0, -2.001]


@pytest.mark.parametrize(("entry", "shape"), [("op: max_pool", (1, 1, 6)), ("op: global_max_pool", (6,))])
def test_mbp_through_a_maximum_shaves_the_top_or_lifts_the_largest(entry, shape):
    points = np.broadcast_to(np.array([[0.5, 3.0], [2.0, -1.0]])[..., None], (2, 2, 6))
    costates = np.array([0.0, 0.5, 2.0, 6.5, -4.0, 1e-30])
    expected = [
        [0, 0, 0, 0],
        [0, 0.5, 0, 0],
        [0, 1.5, 0.5, 0],
        [5 / 6, 10 / 3, 7 / 3, 0],
        [0, -4, 0, 0],
        [0, 1e-30, 0, 0],
    ]
    moves = solved_at(entry, "mbp", points, costates.reshape(shape))
    np.testing.assert_allclose(moves.reshape(4, 6).T, expected, rtol=1e-12)


@pytest.mark.parametrize("rule", ["mbp", "ibp"])
@pytest.mark.parametrize("side", [2, 5])
def test_a_maximum_agrees_with_a_search_over_the_level_that_it_ends_at(side, rule):
    points, costates = ref.normal(side, points=(side, side, 8))["points"], np.r_[-3, -0.2, 0, 1e-3, 0.4, 2, 9, 70]
    points[0] = points[1]
    inverts, ridge = (1, 0.5) if rule == "ibp" else (0, 1)

    def best_move(window, costate):
        def slope(depth):
            return ridge * np.maximum(window - window.max() + depth, 0).sum() + inverts * depth - costate

        if costate <= 0:
            return costate / (inverts + ridge) * np.eye(window.size)[window.argmax()].reshape(window.shape)
        return np.maximum(window - window.max() + optimize.brentq(slope, 0, 100, xtol=1e-14), 0)

    expected = np.stack([best_move(points[..., channel], costates[channel]) for channel in range(8)], -1)
    assert_close(solved_at(f"op: max_pool, size: {side}", rule, points, costates.reshape(1, 1, 8)), expected)


def test_padded_windows_have_the_closed_form_too():
    points, costates = np.array([[3.0, 2, 1], [0, 0, 4], [5, 4, -7]])[..., None], np.full((2, 2, 1), 2.0)
    moves = solved_at("op: max_pool, size: 2, padding: same", "mbp", points, costates)
    assert moves[..., 0].tolist() == [[1.5, 0.5, 0], [0, 0, 2], [1.5, 0.5, 2]]
