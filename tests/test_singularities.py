"""Derivatives of expressions at cusps, and where a singular function is in a branch that is not taken."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, compiled

from moreau_compile.expressions.evaluate import evaluate
from moreau_compile.expressions.syntax import parse

# The expression, the point (a, b), and the gradient there in closed form.
GRADIENTS = [
    ("where(a > 0, sqrt(a), a**2)", (-1, 0), (-2, 0)),
    ("where(a > 0, sqrt(a), a**2)", (4, 0), (0.25, 0)),
    ("where(a > 0, sqrt(a), 3 * a)", (0, 0), (3, 0)),
    ("where(a > 0, b * log(a), b)", (-1, 2), (0, 1)),
    ("where(a == 0, 1 + b, sin(a) / a * b)", (0, 2), (0, 1)),
    ("where(a > 1e-6, b / a, a)", (1e-200, 2), (1, 0)),
    ("where(a > 0, a**b + a**-1.5, a * b)", (-2, 0.5), (0.5, -2)),
    ("where(abs(a) < 1, asin(a) + acos(a) * log1p(a), a)", (-3, 0), (1, 0)),
    ("where(a > 30, a, log(1 + exp(a)))", (1000, 0), (1, 0)),
    ("where(a > 0, where(b > 0, sqrt(a * b), log(a)), b)", (2, -1), (0.5, 0)),
    ("sum(where([a, b] > 0, b * sqrt([a, b]), 0))", (-1, 4), (0, 3)),
    ("where(a > 0, dot(log([a, b]), [b, b]) + norm(sqrt([a, b])), b)", (-1, 4), (0, 1)),
    ("where(a > 0, logsumexp(log([a, b])) + softmax(log([a, b]))[0], b)", (-1, 4), (0, 1)),
    ("sqrt([a, b])[1]", (-1, 4), (0, 0.25)),
    ("max(log(a), b) + min(1 / a, 2 * b) + clip(b / a, -5, 5) + relu(log(a))", (0, 1), (0, 3)),
    ("max(sqrt([a, b]))", (0, 4), (0, 0.25)),
    ("sqrt(a**2 + b**2) + a", (0, 0), (1, 0)),
    ("sqrt(a**2 + b**2)", (3, 4), (0.6, 0.8)),
    ("(a * a + b * b)**0.5 + sqrt(dot([a, b], [a, b])) + norm([a, b])**0.5 + b", (0, 0), (0, 1)),
    ("sqrt((a - b)**2) + sqrt(abs(a - b)) + sqrt(max(a - b, 0)) + b", (2, 2), (0, 1)),
    ("acos(cos(a)) + asin(1 - b**2) + atan2(a, b) + a", (0, 0), (1, 0)),
    ("a * sqrt(a) + b", (0, 0), (0, 1)),
    ("sqrt(a * zero) + a", (2, 0), (1, 0)),
]


def create_function(text):
    return lambda point: evaluate(parse(text), {"a": point[0], "b": point[1], "zero": jnp.zeros(())}, "float64")


def test_gradients_in_both_modes_match_closed_forms():
    def differentiate(points):
        functions = [create_function(text) for text, _, _ in GRADIENTS]
        return [(jax.grad(f)(point), jax.jacfwd(f)(point)) for f, point in zip(functions, points, strict=True)]

    results = jax.jit(differentiate)([np.array(point, float) for _, point, _ in GRADIENTS])
    for (text, _, expected), gradients in zip(GRADIENTS, results, strict=True):
        np.testing.assert_allclose(gradients, [expected] * 2, atol=1e-12, err_msg=text)


def test_hessian_ignores_the_untaken_branch():
    function = create_function("where(a > 0, b * sqrt(a), a**2 * b)")
    np.testing.assert_allclose(jax.jit(jax.hessian(function))(np.array([-1.0, 3.0])), [[6, -2], [-2, 0]])


@pytest.mark.parametrize("text", ["sqrt(a)", "sqrt(1 - (a + 1)**2 + b)", "sqrt(a)**2", "where(b < 1, a**0.5, 0)"])
def test_infinite_slope_is_not_replaced(text):
    assert not np.isfinite(jax.jit(jax.grad(create_function(text)))(np.zeros(2))[0])


def test_nan_in_the_taken_branch_is_diagnosed():
    spec = "nodes: [{name: f, op: expr, expr: 'where(w < 0, sqrt(w), w)', weights: {w: {}}}]\nobjective: squared_error"
    assert "node 'f' is the first whose value is not finite" in compiled(spec).diagnose({"f": {"w": -1.0}})


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("sin(a) * exp(a) / log(a)", lambda a: jnp.sin(a) * jnp.exp(a) / jnp.log(a)),
        ("max(a**2, tanh(a))", lambda a: jnp.maximum(a**2, jnp.tanh(a))),
    ],
)
def test_expression_without_a_cusp_or_singular_branch_adds_no_primitive(text, function):
    def list_primitives(f):
        return [equation.primitive.name for equation in jax.make_jaxpr(jax.grad(f))(np.float64(2)).eqns]

    assert list_primitives(lambda a: evaluate(parse(text), {"a": a}, "float64")) == list_primitives(function)


@pytest.mark.parametrize(("rule", "expected"), [("gbp", -0.02), ("mbp", -0.02 / 1.02), ("ibp", None)])
def test_directions_through_a_node_and_an_objective(rule, expected):
    spec = """
        alpha: 0.01
        nodes: [{name: f, op: expr, expr: $node, weights: {w: {shape: [3]}}, rules: {weights: $rule}}]
        objective: {op: expr, expr: $term}
    """
    node, term = "[where(w[0] > 0, sqrt(w[0]), w[0]**2), w[1], w[2]]", "x[0] + sqrt(x[1]**2 + x[2]**2)"
    weights = {"f": {"w": np.array([-1.0, 0, 0])}}
    if expected is None:
        # The stationary point of ((y + 1)**2 - 1 + 0.01)**2 / 2 + y**2 / 4 that is next to zero.
        expected = min(np.roots([2, 6, 4.52, 0.02]), key=abs).real
    directions = compiled(spec, node=node, term=term, rule=rule).value_and_directions(weights)[1]
    assert_close(directions, {"f": {"w": np.array([expected, 0, 0])}}, 1e-6)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_ode_with_quadratic_drag_starts_from_rest(differentiate):
    spec = """
        nodes:
          - op: ode
            length: 2
            dt: 1
            start: {u: 0, v: 0}
            weights: {g: {}}
            let: {square: u**2 + v**2, speed: sqrt(square), lift: log(u)}
            derivatives: {u: "where(u > 0, lift, 0) - speed * u", v: g - speed * v + sqrt(g * t)}
        objective: {op: expr, expr: u + v}
    """
    # v = 2g - g**2 + sqrt(g) after two steps.
    assert_close(differentiate(compiled(spec).objective)({"ode": {"g": 4.0}}), {"ode": {"g": 2 - 8 + 0.25}})
