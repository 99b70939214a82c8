"""Expressions against NumPy and SciPy."""

import jax
import numpy as np
import pytest
from scipy import special

from moreau_compile.errors import SpecError
from moreau_compile.expressions.evaluate import evaluate
from moreau_compile.expressions.syntax import FUNCTIONS, constant_value, degree, parse

a, b = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3))
m = np.outer(a, b)
VALUES = {"a": a, "b": b, "m": m, "k": 3.0, "µ": 2.0}
SAME_IN_NUMPY = "abs acos asin atan cos cosh cumsum diff exp expm1 floor log log1p sign sin sinh sqrt square tan tanh"

CASES = {f"{name}(a)": getattr(np, name)(a) for name in SAME_IN_NUMPY.split()} | {
    "-a**2 + +b / k - 1e-3": -(a**2) + b / 3 - 0.001,
    "a**b * 2**-1 + 7 // k + 7 % k": a**b / 2 + 3,
    "transpose(m) @ a + dot(a, b)": m.T @ a + a @ b,
    "where(a > b, a, 0) + (a <= 0.5)": np.where(a > b, a, 0) + (a <= 0.5),
    "clip(a, 0.2, 0.5) + atan2(a, b)": np.clip(a, 0.2, 0.5) + np.arctan2(a, b),
    "max(a, b) + min(a) + max(k) + min(1, 2)": np.maximum(a, b) + a.min() + 4,
    "sum(m, 0) + mean(m, -1) + sum(m) + norm(a)": m.sum(0) + m.mean(-1) + m.sum() + np.linalg.norm(a),
    "concat([a[-1], 1], m[0, ::2], k)": [a[-1], 1, *m[0, ::2], 3],
    "a[:, None] * m[..., 1]": a[:, None] * m[:, 1],
    "erf(a) + sigmoid(a) + silu(a) + relu(a - b)": special.erf(a) + (1 + a) * special.expit(a) + np.maximum(a - b, 0),
    "softmax(a) + softplus(a) + logsumexp(m)": special.softmax(a) + np.logaddexp(0, a) + special.logsumexp(m, -1),
    "gelu(a)": a / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (a + 0.044715 * a**3))),
    "µ * a  # a comment ends at its line\n + b": 2 * a + b,
}


def test_values_agree_with_numpy():
    assert all(any(f"{name}(" in text for text in CASES) for name in FUNCTIONS)
    arrays = {"a": a, "b": b, "m": m}
    found = jax.jit(lambda given: {text: evaluate(parse(text), VALUES | given, "float64") for text in CASES})(arrays)
    for text, expected in CASES.items():
        np.testing.assert_allclose(found[text], expected, rtol=1e-12, err_msg=text)


def test_derivatives_are_finite_at_zero():
    hessian = jax.hessian(lambda x: evaluate(parse("sum(x**2) + norm(x)**4"), {"x": x}, "float64"))
    np.testing.assert_array_equal(jax.jit(hessian)(np.zeros(2)), 2 * np.eye(2))


def test_constants():
    assert constant_value("2 * pi / k + sqrt(4)", {"k": 4.0}) == np.pi / 2 + 2


def test_an_index_out_of_range_is_refused():
    with pytest.raises(IndexError):
        evaluate(parse("a[3]"), VALUES, "float64")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.T", "not allowed"),
        ("(lambda: 1)()", "not allowed"),
        ("[i for i in a]", "not allowed"),
        ("'text'", "not allowed"),
        ("sum(a, axis=0)", "not allowed"),
        ("import os", "not a valid expression"),
        ("lambda * a", "'lambda' is a reserved word"),
        ("a^2", r"write \*\*"),
        ("sine(a)", "did you mean 'sin'"),
        ("sin(a, b)", "give it 1"),
        ("a[b]", "not a whole number"),
        ("1/0", "too large or undefined"),
        ("(-1)**0.5", "too large or undefined"),
        ("a" + "[-a" * 150 + "]" * 150, "limit of 200 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(text, message):
    with pytest.raises(SpecError, match=message):
        parse(text)


def test_degree():
    degrees = {"sin(k)": 0, "k * a[0] - sum(a) / k": 1, "m @ a": 1, "a * a": 2, "k / a": 2, "relu(a)": 2}
    assert {text: degree(parse(text), ["a"]) for text in degrees} == degrees
