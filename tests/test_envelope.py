"""`moreau_grad` and `moreau_envelope` against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from reference import assert_close, normal
from scipy import optimize, special

import moreau_compile as mc

TREE = {"a": np.array([[1.0, -2.0], [0.3, 0.0]]), "b": (np.array(0.5), np.array([4.0]))}


def bowl(tree, centre=0.0, *, steepness=1.0):
    return steepness * sum(jnp.sum((leaf - centre) ** 2) for leaf in jax.tree.leaves(tree)) / 2


def l1(x):
    return jnp.abs(x).sum()


def test_a_pytree_with_further_arguments_and_a_traced_alpha():
    found = jax.jit(lambda alpha: mc.moreau_grad(bowl, alpha)(TREE, 1.0, steepness=3.0))
    for alpha in (0.0, 1e-30, 0.5, 1e9):
        assert_close(found(alpha), jax.tree.map(lambda x: 3 * alpha / (1 + 3 * alpha) * (x - 1), TREE))  # noqa: B023


def test_it_maps_over_points_and_alphas():
    points, alphas = np.array([-3.0, 0.0, 2.0, 6.0]), np.array([1.0, 0.1, 10.0, 2.0])
    found = jax.jit(jax.vmap(lambda x, alpha: mc.moreau_grad(jnp.exp, alpha)(x)))(points, alphas)
    np.testing.assert_allclose(found, special.lambertw(alphas * np.exp(points)).real, rtol=1e-7)


def test_the_envelope_has_its_closed_form_and_its_gradient_is_the_moreau_gradient():
    def envelope(tree, alpha, centre):
        return mc.moreau_envelope(bowl, alpha)(tree, centre)

    found = jax.jit(jax.value_and_grad(envelope, (0, 1, 2)))(TREE, 3.0, 1.0)
    gaps = ref.ravel(TREE) - 1
    slopes = jax.tree.map(lambda x: 0.75 * (x - 1), TREE), gaps @ gaps / 32, -0.75 * gaps.sum()
    assert_close(found, (0.75 * gaps @ gaps / 2, slopes))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5)])
def test_the_l1_norm_gives_soft_thresholding_and_the_huber_function(dtype, tolerance):
    points = np.append(normal(0, x=(2, 299))["x"], np.zeros((2, 1)), 1).astype(dtype)
    values, moves = jax.jit(jax.vmap(jax.value_and_grad(mc.moreau_envelope(l1, 0.7))))(points)
    assert moves.dtype == dtype
    assert_close((values, moves), (special.huber(0.7, points).sum(1), points.clip(-0.7, 0.7)), tolerance)


def test_kinks_that_join_several_entries():
    matrix, x = normal(0, matrix=(6, 6), x=6).values()
    found = jax.jit(lambda alpha: mc.moreau_grad(lambda at: l1(matrix @ at), alpha)(x))
    for alpha in (0.2, 0.6, 5.0):
        # By duality the answer is the projection of x on the image of a box.
        assert_close(found(alpha), matrix.T @ optimize.lsq_linear(matrix.T, x, (-alpha, alpha), method="bvls").x, 1e-6)


def test_it_works_on_a_whole_number_outside_jit():
    assert mc.moreau_grad(jnp.abs, alpha=5)(2) == pytest.approx(2, abs=1e-12)


def test_a_limit_on_iterations_is_kept_and_reported():
    move, report = mc.moreau_grad(jnp.cosh, 0.5, solver="gd", step_size=1, iterations=1, with_report=True)(1.0)
    assert move == pytest.approx(0.5 * np.sinh(1)) and report.iterations == 1
    assert report.residual == pytest.approx(abs(move - 0.5 * np.sinh(1 - move)) / move)


def test_no_minimiser_is_an_error_or_under_jit_nan():
    gradient = mc.moreau_grad(lambda x: -(x**2), alpha=1)
    with pytest.raises(mc.RunError, match=r"no minimiser.*smaller alpha"):
        gradient(1.0)
    assert np.isnan(jax.jit(gradient)(1.0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": -1}, "alpha.*at least 0"),
        ({"solver": "lbgfs"}, "lbfgs"),
        ({"scale": 2}, "scale"),
        ({}, "not a scalar"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(mc.SpecError, match=message):
        mc.moreau_grad(jnp.sin, **settings)(np.ones(2))
