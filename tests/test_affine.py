"""`ibp` through badly scaled affine blocks against NumPy, and residuals that expose an unconverged solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, compiled, normal, random_weights

import moreau_compile as mc
from moreau_compile.solvers import least_squares

SCALES = np.geomspace(1, 1000, 200)
TOLERANCES = {"float32": 1e-5, "float64": 1e-9}


def solve_ridge(design, targets, damping):
    left, singular_values, right = np.linalg.svd(np.asarray(design, float), full_matrices=False)
    return right.T * (singular_values / (singular_values**2 + damping)) @ left.T @ targets


def compile_expr(expression, weight_shape, output_shape, dtype="float32", rule="ibp"):
    spec = """
        inputs: {x: {shape: [200]}, costate: {shape: $output_shape}}
        nodes:
          - {name: node, op: expr, from: x, expr: $expr, weights: {w: {shape: $weight_shape}}, rules: {weights: $rule}}
        objective: {op: expr, expr: costate * x}
    """
    return compiled(spec, dtype=dtype, expr=expression, weight_shape=weight_shape, output_shape=output_shape, rule=rule)


def make_batch(row_count, output_shape):
    batch = normal(0, x=(row_count, 200), costate=(row_count, *output_shape))
    return jax.tree.map(np.float32, batch | {"x": batch["x"] * SCALES})


@pytest.mark.parametrize(
    ("dtype", "row_count", "output_shape"), [("float32", 128, [3]), ("float64", 300, [])], ids=["wide", "tall"]
)
def test_ibp_on_expr_weights_with_badly_scaled_columns_is_exact(dtype, row_count, output_shape):
    jax.config.update("jax_enable_x64", dtype == "float64")
    program = compile_expr("x @ w", [200, *output_shape], output_shape, dtype)
    batch = make_batch(row_count, output_shape)
    result = program.apply(random_weights(program), batch, mask=np.arange(row_count) > 0)
    expected = solve_ridge(batch["x"][1:], batch["costate"][1:], 0.5 * (row_count - 1))
    assert_close(result.directions["node"]["w"], expected, TOLERANCES[dtype])
    assert result.reports["node.weights"].residual < 1e-3


def test_ibp_on_the_states_and_weights_of_an_undeclared_affine_function_is_exact(without_x64):
    values = jax.tree.map(np.float32, normal(0, kernel=(40, 40), x=(3, 40), costate=(3, 40)))
    kernel, x = values.pop("kernel") * np.geomspace(1, 1e4, 40, dtype="float32"), values["x"]
    x *= np.float32([[1], [1e2], [1e4]])
    graph = mc.Graph()
    graph.input("x", shape=[40])
    graph.input("costate", shape=[40])
    graph.add(mc.ops.Position(), "x", name="shift")
    graph.add(mc.ops.Function(jax.jit(jnp.matmul), kernel), "shift", name="node", states="ibp", weights="ibp")
    graph.objective(mc.ops.Expr(expr="costate * x"), "node")
    directions = mc.compile(graph).apply({"shift": {"table": np.zeros(40)}, "node": kernel}, values).directions
    assert_close(directions["shift"]["table"], solve_ridge(kernel, values["costate"].T, 0.5).mean(1), 1e-3)
    assert_close(directions["node"], solve_ridge(x, values["costate"], 1.5).T, 1e-3)


@pytest.mark.parametrize("max_entries", [10**6, 0], ids=["full-matrix", "preconditioned"])
def test_least_squares_rejects_a_stacking_that_does_not_match_the_map(monkeypatch, max_entries):
    monkeypatch.setattr(least_squares, "MAX_DESIGN_ENTRIES", max_entries)
    matrix, targets = normal(0, matrix=(300, 200), targets=300).values()
    matrix *= SCALES

    def solve(targets):
        stackings = [lambda vector: vector.reshape(-1, 2)]
        return least_squares.solve_least_squares(lambda y: matrix @ y, jnp.zeros(200), targets, 0.5, stackings)

    solution, residual = jax.jit(solve)(targets)
    assert_close(solution, solve_ridge(matrix, targets, 0.5), 1e-9)
    assert residual < 1e-6


@pytest.mark.parametrize(
    ("entry", "rule"),
    [
        ("op: dense, features: 1, bias: false", {"rule": "ibp", "solver": "lbfgs"}),
        ("op: dense, features: 1, bias: false, activation: {op: leaky_relu, slope: 0.999999}", {"rule": "ibp"}),
    ],
    ids=["lbfgs", "batch-space"],
)
def test_the_residual_of_a_default_solve_bounds_its_relative_error(entry, rule):
    spec = f"""
        inputs: {{x: {{shape: [200]}}, costate: {{shape: [1]}}}}
        nodes: [{{name: node, from: x, {entry}, rules: {{weights: $rule}}}}]
        objective: {{op: expr, expr: costate * x}}
    """
    program, batch = compiled(spec, rule=rule), make_batch(300, [1])
    batch["x"][:, -1] *= 100
    result = program.apply(random_weights(program), batch)
    actual, expected = result.directions["node"]["kernel"], solve_ridge(batch["x"], batch["costate"], 150)
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(actual)
    assert 0.1 < relative_error <= result.reports["node.weights"].residual
    assert "node.weights" in program.lowering.plan(1).converging_sites


@pytest.mark.parametrize("settings", [{"iterations": 3}, {"tol": 0.1}, {"solver": "gd", "step_size": 0.1}])
def test_a_rule_that_stops_early_on_purpose_is_not_expected_to_converge(settings):
    program = compile_expr("x @ w", [200], [], rule={"rule": "ibp"} | settings)
    assert not program.lowering.plan(1).converging_sites
