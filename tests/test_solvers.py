"""Every solver on every problem, and the linear solves against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, normal
from scipy import optimize, special
from test_affine import solve_ridge

from moreau_compile.solvers import SOLVERS, Problem, minimise
from moreau_compile.solvers.linear_cg import linear_cg
from moreau_compile.solvers.ridge import ridge
from moreau_compile.solvers.scalar import bracketed_newton, wright_omega

BUILT_IN = [name for name, kind in SOLVERS.items() if kind.__module__.startswith("moreau_compile.")]
MATRIX = normal(0, matrix=(4, 4))["matrix"] * [1, 2, 4, 8]
HESSIAN, PULL = MATRIX.T @ MATRIX + np.eye(4), np.array([1.0, -2, 3, 0.5])
BOX = np.array([-0.1, -0.1, 0, -1]), np.array([0.1, 1, 1, 0])


def quadratic(y):
    return y @ HESSIAN @ y / 2 - PULL @ y


def boxed_minimiser():
    root = np.linalg.cholesky(HESSIAN).T
    return optimize.lsq_linear(root, np.linalg.solve(root.T, PULL), BOX, method="bvls").x


# A function, whether it is kept within BOX, and its minimiser. NaN stands for none.
PROBLEMS = {
    "quadratic": (quadratic, False, np.linalg.solve(HESSIAN, PULL)),
    "bounded": (quadratic, True, boxed_minimiser()),
    "rosenbrock": (lambda y: jnp.sum(10 * (y[1::2] - y[::2] ** 2) ** 2 + (1 - y[::2]) ** 2), False, np.ones(4)),
    "concave at the start": (lambda y: jnp.sum(jnp.log1p((y - 3) ** 2)), False, np.full(4, 3.0)),
    "undefined further on": (lambda y: jnp.sum(-50 * y - jnp.log(1 - y)), False, np.full(4, 0.98)),
    "far away": (lambda y: jnp.sum(1e-4 * (y - 300) ** 2), False, np.full(4, 300.0)),
    "solved at the start": (lambda y: y @ y, False, np.zeros(4)),
    "unbounded": (lambda y: -jnp.sum(jnp.exp(y)), False, np.full(4, np.nan)),
    "not finite": (lambda y: jnp.sum(jnp.sqrt(y - 1)), False, np.full(4, np.nan)),
}


@pytest.fixture(scope="module", params=BUILT_IN)
def solve(request):
    """One compile serves all problems: the position in the table is an argument."""
    functions = [function for function, *_ in PROBLEMS.values()]

    @jax.jit
    def by_position(position, bounds):
        def shifted(y):
            return jax.lax.switch(position, functions, y) - jax.lax.switch(position, functions, jnp.zeros(4))

        problem = Problem(jax.value_and_grad(shifted), jax.grad(shifted)(jnp.zeros(4)), bounds=bounds, reach=1e6)
        return minimise(problem, SOLVERS[request.param](), 2000)

    everywhere = np.full(4, -np.inf), np.full(4, np.inf)
    return lambda name: by_position(list(PROBLEMS).index(name), BOX if PROBLEMS[name][1] else everywhere)


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_solver_solves_every_problem(solve, name):
    answer, report = solve(name)
    np.testing.assert_allclose(answer, PROBLEMS[name][2], rtol=1e-7, atol=1e-8)
    assert report.unbounded == (name == "unbounded")
    assert np.isnan(answer).all() or report.residual <= 1e-10


def test_cg_and_newton_end_on_a_quadratic_as_early_as_theory_says():
    problem = Problem(jax.value_and_grad(quadratic), jnp.asarray(-PULL))
    for name, iterations in [("cg", 4), ("newton", 1)]:
        answer, _ = jax.jit(lambda: minimise(problem, SOLVERS[name](), iterations))()  # noqa: B023
        assert_close(answer, PROBLEMS["quadratic"][2])


def test_linear_cg_takes_a_right_side_of_any_size():
    solve = jax.jit(lambda right_side: linear_cg(lambda vector: HESSIAN @ vector, right_side, 50))
    for size in (1e-300, 1.0, 1e300):
        assert_close(np.asarray(solve(size * PULL)[0]) / size, np.linalg.solve(HESSIAN, PULL))
    answer, report = solve(np.zeros(4))
    assert not answer.any() and report.residual == 0


def test_linear_cg_stops_before_negative_curvature():
    answer, report = linear_cg(lambda vector: jnp.array([2.0, -1.0]) * vector, jnp.array([1.0, 0.5]), 10)
    assert_close(answer, np.array([1.0, 0.5]) * 1.25 / 1.75)
    assert report.residual > 0.1


@pytest.mark.parametrize("shape", [(40, 6), (6, 40)], ids=["tall", "wide"])
def test_float32_ridge_matches_the_svd_for_a_batch_of_well_and_ill_conditioned_designs(without_x64, shape):
    design, targets = map(np.float32, normal(0, design=shape, targets=(shape[0], 2)).values())
    repeated = design.copy()
    repeated[0] = repeated[1]
    repeated[:, 0] = repeated[:, 1]
    designs = np.stack([design, *(np.float32(scale) * repeated for scale in (1, 10, 1e3, 65535))])
    for batch in (designs, np.stack([design] * len(designs))):
        solutions = jax.vmap(ridge, (0, None, None))(batch, targets, 0.01)
        for solution, matrix in zip(solutions, batch, strict=True):
            assert_close(solution, solve_ridge(matrix, targets, 0.01), 1e-3)


def test_bracketed_newton_finds_roots_from_which_plain_newton_flies_off():
    roots = np.array([-30.0, -2.0, 0.0, 1e-20, 5.0])
    found, _ = bracketed_newton(
        lambda y: (jnp.arctan(y - roots), 1 / (1 + (y - roots) ** 2)), np.full(5, -50.0), np.full(5, 50.0), np.zeros(5)
    )
    np.testing.assert_allclose(found, roots, rtol=1e-13)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 1e-5)])
def test_wright_omega_is_scipys(dtype, tolerance):
    arguments = np.concatenate([np.linspace(-60, 60, 241), [-np.inf, 1e4, 1e30]])
    found = jax.jit(wright_omega)(arguments.astype(dtype))
    np.testing.assert_allclose(found, special.wrightomega(arguments), rtol=tolerance)


def test_float64_fallback_solves_every_column_of_wide_targets():
    random = np.random.default_rng(0)
    design, targets = np.repeat(random.integers(0, 60000, (3, 10)), 2, axis=0), random.normal(size=(6, 600))
    left, values, right = np.linalg.svd(design[::2] * np.sqrt(2), full_matrices=False)
    expected = right.T * (values / (values**2 + 0.5)) @ left.T @ (targets[::2] + targets[1::2]) / np.sqrt(2)
    actual = ridge(design.astype("float32"), targets.astype("float32"), 0.5)
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
