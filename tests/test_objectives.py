"""Each objective under each rule, against SciPy. A new objective is one row of `OBJECTIVES`."""

import numpy as np
import pytest
import reference as ref
from reference import assert_close, compiled
from scipy import optimize
from test_ops import absolute, relu

import moreau_compile as mc

POINT = np.array([[0.9, -1.6, 0.2], [2.5, 0.3, -0.4]])
NUMBERS, LABELS = np.array([[0.5, 0.7, 0.1], [-1.0, 0.3, 2.0]]), np.array([1, 0])
SIGNS, CHANCES = np.array([[1.0, 1, -1], [1, -1, -1]]), np.array([[1, 0, 0.3], [0, 1, 1]])


def huber(x, target):
    return np.where(np.abs((x - target).real) < 0.7, (x - target) ** 2 / 2, 0.7 * absolute(x - target) - 0.7**2 / 2)


# Its entry in a spec, its target and its value, entry by entry.
OBJECTIVES = {
    "squared_error": ("op: squared_error", NUMBERS, ref.squared_error),
    "absolute_error": ("op: absolute_error", NUMBERS, lambda x, target: absolute(x - target)),
    "huber": ("op: huber, delta: 0.7", NUMBERS, huber),
    "hinge": ("op: hinge", SIGNS, lambda x, signs: relu(1 - signs * x)),
    "hinge-labels": ("op: hinge", LABELS, lambda x, labels: relu(1 - (2 * np.eye(3)[labels] - 1) * x)),
    "cross_entropy": ("op: cross_entropy", LABELS, ref.cross_entropy),
    "binary_cross_entropy": ("op: binary_cross_entropy", CHANCES, lambda x, p: np.log(1 + np.exp(x)) - p * x),
    "expr": ("op: expr, expr: cosh(x - target)", NUMBERS, lambda x, target: np.cosh(x - target)),
}
KINKED = ["absolute_error", "hinge", "hinge-labels"]
SMOOTH = [name for name in OBJECTIVES if name not in KINKED]


def costate_of(entry, target, rule, point=POINT, shortcuts=True):
    """A function from α to the loss and the objective's co-state at `point`."""
    spec = f"""
        inputs: {{x: {{shape: $shape}}, y: $target}}
        nodes: [{{op: position, from: x}}]
        objective: {{{entry}, target: y, rule: $rule, coefficient: 1.5}}
    """
    declared = {"shape": target.shape, "dtype": "int" if target.dtype == int else "float"}
    program = compiled(spec, shortcuts, shape=point.shape, target=declared, rule=rule)
    weights, batch = {"position": {"table": np.zeros_like(point)}}, {"x": point[None], "y": target[None]}

    def at(alpha):
        loss, directions = program.value_and_directions(weights, batch, settings={"alpha": alpha})
        return loss, np.asarray(directions["position"]["table"])

    return at


def test_every_loss_has_a_row():
    losses = {
        name for name, kind in mc.ops.OPS.items() if kind.__module__.endswith(("ops.losses", "ops.cross_entropy"))
    }
    assert losses | {"expr"} == {name.partition("-")[0] for name in OBJECTIVES}


@pytest.mark.parametrize(
    ("rule", "shortcuts", "alphas"),
    [
        ({"rule": "mbp", "scale": 2.0}, True, [0.01, 0.4, 10]),
        ({"rule": "mbp", "scale": 2.0}, False, [0.01, 0.4, 10]),
        ({"rule": "ibp", "damping": 2.0}, True, [0.01, 0.4, 10]),
        ({"rule": "ibp", "damping": 2.0}, False, [0.01, 0.4]),
    ],
    ids=["mbp", "mbp-generic", "ibp", "ibp-generic"],
)
@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_objective_agrees_with_scipy(name, rule, shortcuts, alphas):
    entry, target, function = OBJECTIVES[name]
    found = costate_of(entry, target, rule, shortcuts=shortcuts)

    def value(x):
        return 1.5 * function(x, target).sum()

    for alpha in alphas:
        assert_close(found(alpha), (value(POINT), ref.back_propagate(rule, value, POINT, alpha)))
    assert not found(0.0)[1].any()


@pytest.mark.parametrize("name", KINKED)
def test_mbp_of_a_kinked_objective_minimises_each_entry(name):
    entry, target, function = OBJECTIVES[name]
    found = costate_of(entry, target, {"rule": "mbp", "scale": 2.0})

    def best_move(index, alpha):
        def cost(move):
            return alpha * 1.5 * function(POINT - 2 * move, target)[index] / 2 + move**2 / 2

        return optimize.minimize_scalar(cost, bounds=(-5, 5), options={"xatol": 1e-12}).x

    for alpha in (0.01, 0.4, 10):
        expected = np.reshape([best_move(index, alpha) for index in np.ndindex(POINT.shape)], POINT.shape)
        assert_close(found(alpha), (1.5 * function(POINT, target).sum(), expected), 1e-5)


@pytest.mark.parametrize("name", KINKED)
def test_ibp_of_a_kinked_objective_is_as_low_as_a_search_without_slopes_gets(name):
    entry, target, function = OBJECTIVES[name]
    found = costate_of(entry, target, {"rule": "ibp", "damping": 0.3})

    def cost(move, alpha):
        change = 1.5 * (function(POINT - move.reshape(POINT.shape), target) - function(POINT, target)).sum()
        return (change + alpha) ** 2 / 2 + 0.3 * np.sum(move**2) / 2

    for alpha in (0.01, 3, 20):
        move = found(alpha)[1].ravel()
        # The problem is convex near its minimiser, so a search from the answer would find any better point.
        searches = [optimize.minimize(cost, start, (alpha,), "Powell", tol=1e-12).fun for start in (0 * move, move)]
        assert cost(move, alpha) <= min(searches) * (1 + 1e-10)


def test_cross_entropy_stays_stationary_at_extreme_logits_and_alphas():
    logits = np.array([[800.0, 0, -800], [800, 0, -800], [30, 29, -5], [0, 0, 0], [3, -np.inf, 1]])
    labels = np.array([0, 2, 1, 1, 2])
    spec = """
        inputs: {x: {shape: [5, 3]}, y: {shape: [5], dtype: int}}
        nodes: [{op: position, from: x}]
        objective: {op: cross_entropy, target: y, rule: mbp, coefficient: 5}
    """
    program, batch = compiled(spec), {"x": logits[None], "y": labels[None]}
    for alpha in (1e-12, 1.0, 1e3, 1e8):
        result = program.apply({"position": {"table": np.zeros((5, 3))}}, batch, settings={"alpha": alpha})
        move = np.asarray(result.directions["position"]["table"])
        shares = ref.softmax(logits - move - (logits - move).max(1, keepdims=True)) * (1 - np.eye(3)[labels])
        assert_close(move, alpha * (shares - np.eye(3)[labels] * shares.sum(1, keepdims=True)), 1e-9)
        assert result.loss == pytest.approx(1600 + np.log(1 + np.e) + np.log(3) + np.log(1 + np.e**2))


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_is_never_a_silent_zero(label):
    assert np.isnan(costate_of("op: cross_entropy", np.array([0, label]), "gbp")(1.0)[0])


def test_a_column_and_a_flat_target_are_aligned_and_never_broadcast():
    spec = """
        inputs: {x: {shape: [1]}, y: {shape: $shape}}
        nodes: [{op: position, from: x}]
        objective: {op: squared_error, target: y}
    """
    batch = {"x": np.array([[1.0], [2.0]]), "y": np.array([1.0, 4.0])}
    assert compiled(spec, shape=[]).objective({"position": {"table": np.zeros(1)}}, batch) == 1
    with pytest.raises(mc.SpecError, match="never broadcast"):
        compiled(spec, shape=[3])


@pytest.mark.parametrize(("rule", "size"), [("mbp", 0.1), ("ibp", 0.1 / 1.5)])
def test_a_loss_as_a_node_takes_a_negative_costate(rule, size):
    spec = """
        nodes:
          - {name: c, op: expr, expr: c, weights: {c: {shape: [2]}}}
          - {op: absolute_error, rules: {states: $rule}}
        objective: {op: expr, expr: -0.1 * x}
    """
    directions = compiled(spec, rule=rule).value_and_directions({"c": {"c": np.array([2.0, -3.0])}})[1]
    assert_close(directions, {"c": {"c": np.array([-size, size])}})


def test_ibp_keeps_its_digits_when_a_class_is_ruled_out():
    logits = np.array([[1, 2, -np.inf, 0.5]])
    gradient = 1.5 * (ref.softmax(logits) - np.eye(4)[0])
    found = costate_of("op: cross_entropy", np.array([0]), "ibp", logits)(1e-20)[1]
    assert_close(found, 1e-20 * gradient / (np.sum(gradient**2) + 0.5))


def test_a_negative_alpha_never_gives_a_closed_form_with_the_wrong_sign():
    with pytest.raises(mc.SpecError, match="alpha is negative"):
        costate_of("op: absolute_error", NUMBERS, "mbp")(np.array(-0.1))
