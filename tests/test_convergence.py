"""`converged` means a small first-order residual, whatever the units of the weights and of the cost."""

import json

import jax
import numpy as np
import pytest
from jax.experimental.ode import odeint
from scipy import optimize

import moreau_compile as mc

TIMES = np.linspace(0, 5, 20)


def compile_spec(**spec):
    return mc.compile(mc.loads(json.dumps({"oracle": "dual", "alpha": "auto"} | spec)))


def solve_spec(batch=None, steps=200, **spec):
    program = compile_spec(**spec)
    return program.solve(program.init(jax.random.key(0)), batch, steps)


def build_control(derivatives, cost, init=0, **settings):
    node = {"name": "plant", "op": "ode", "length": 50, "start": dict.fromkeys(derivatives, 0)}
    node |= {"controls": {"u": {"init": init}}, "derivatives": derivatives} | settings
    return {"nodes": [node], "objective": {"op": "expr", "expr": cost}}


def build_function(expression, **weights):
    node = {"name": "model", "op": "expr", "expr": expression, "weights": weights}
    return {"nodes": [node], "objective": {"op": "expr", "expr": "sum(x)"}}


def test_control_with_tiny_gain_reaches_zero_cost():
    solution = solve_spec(**build_control({"x": "v", "v": "u / 2e6"}, "(x - 10)**2 + v**2", dt=1))
    assert solution.status == "converged" and solution.cost < 1e-6


def test_fit_with_tiny_amplitude_finds_rate():
    spec = build_function("a * exp(-k * s)", a={"init": 1e-9}, k={"init": 0.35})
    spec |= {"inputs": {"s": {}, "y": {}}, "objective": {"op": "squared_error", "target": "y"}}
    solution = solve_spec({"s": TIMES, "y": 2e-9 * np.exp(-0.7 * TIMES)}, **spec)
    assert solution.status == "converged"
    np.testing.assert_allclose([solution.weights["model"][name] for name in "ak"], [2e-9, 0.7], rtol=1e-4)


def test_pendulum_descends_from_near_maximum_and_does_not_converge_on_it():
    derivatives = {"theta": "omega", "omega": "-10 * sin(theta) + u"}
    program = compile_spec(**build_control(derivatives, "1 + cos(theta)", dt=0.04, running_cost="1e-4 * u**2"))
    solution = program.solve({"plant": {"u": np.full(50, 0.01, np.float32)}})
    assert (solution.status, solution.cost) == ("converged", pytest.approx(0.0922, rel=1e-3))
    # Swinging back first is another local minimum, at 0.158.
    assert program.solve({"plant": {"u": np.full(50, 1e-8, np.float32)}}).cost < 0.16
    assert program.solve({"plant": {"u": np.zeros(50, np.float32)}}).status == "max_steps"


def test_infinite_slope_on_bound_does_not_stop_gradient_descent():
    spec = build_function("50 * (sqrt(c) - 0.2)**2", c={"init": 1, "bounds": [0, 4]})
    program = compile_spec(**spec, oracle="backprop")
    for start in (1, 0, 4):
        solution = program.solve({"model": {"c": np.float32(start)}})
        assert (solution.status, solution.weights["model"]["c"]) == ("converged", pytest.approx(0.04, rel=1e-4))


def test_weight_that_approaches_its_bound_converges():
    spec = build_function("(c + 1)**2", c={"init": 1, "bounds": [0, 4]})
    solution = solve_spec(**spec, optimizer={"learning_rate": 0.5}, steps=60)
    assert (solution.status, solution.cost) == ("converged", pytest.approx(1))


def test_cost_that_cancels_to_zero_converges():
    solution = solve_spec(**build_function("1 + cos(c)", c={"init": 2}), oracle="backprop")
    assert (solution.status, solution.weights["model"]["c"]) == ("converged", pytest.approx(np.pi, rel=1e-3))


def test_cost_that_cancels_at_zero_weight_converges():
    solution = solve_spec(**build_function("(sigmoid(c) - 0.5)**2", c={"init": 14}))
    assert (solution.status, solution.weights["model"]["c"]) == ("converged", pytest.approx(0, abs=1e-5))


def test_rounding_error_of_large_weight_does_not_hide_gradient_of_another():
    solution = solve_spec(**build_function("(a - 1e6)**2 + 1e-4 * (b - 1)**2", a={"init": 1e6}, b={"init": 0}))
    assert (solution.status, solution.weights["model"]["b"]) == ("converged", pytest.approx(1, rel=1e-4))


@pytest.mark.parametrize(
    ("hidden_nodes", "units"),
    [
        pytest.param([{"op": "dense", "features": 3}, "batch_norm"], [1] * 4, id="bias_without_effect"),
        pytest.param([], [1] * 259 + [1e-6], id="one_tiny_column_of_many"),
    ],
)
def test_affine_network_converges_to_least_squares_cost(hidden_nodes, units):
    random = np.random.default_rng(0)
    x = random.normal(size=(2 * len(units) + 56, len(units)))
    y = x[:, -1:] + 0.1 * random.normal(size=(len(x), 1))
    expected = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), y)[1][0] / len(x) / 2
    solution = solve_spec(
        {"x": x * units, "y": y},
        inputs={"x": {"shape": [len(units)]}, "y": {"shape": [1]}},
        nodes=[*hidden_nodes, {"op": "dense", "features": 1}],
        objective={"op": "squared_error", "target": "y"},
    )
    assert (solution.status, solution.cost) == ("converged", pytest.approx(expected, rel=1e-4))


def test_graph_without_trained_weights_converges():
    spec = build_function("(c - 2)**2", c={"init": 0})
    spec["nodes"][0]["frozen"] = True
    solution = solve_spec(**spec)
    assert (solution.status, solution.cost) == ("converged", 4)


def test_function_with_only_reverse_mode_derivative_converges():
    def compute_decay(weights, time):
        times = jax.numpy.stack([0, time])
        return odeint(lambda x, _, rate: -rate * x, weights["a"], times, weights["k"], rtol=1e-6, atol=1e-6)[1]

    graph = mc.Graph(alpha="auto")
    graph.add(mc.ops.Function(compute_decay, {"a": 1.0, "k": 0.3}), graph.input("s"))
    graph.objective(mc.ops.SquaredError(), target=graph.input("y"))
    times = TIMES + 0.1
    measured = 2 * np.exp(-0.7 * times) + 0.02 * np.random.default_rng(0).normal(size=len(times))
    expected = optimize.curve_fit(lambda s, a, k: a * np.exp(-k * s), times, measured)[0]
    program = mc.compile(graph)
    solution = program.solve(program.init(jax.random.key(0)), {"s": times, "y": measured}, steps=300)
    assert solution.status == "converged"
    np.testing.assert_allclose([solution.weights["function"][name] for name in "ak"], expected, rtol=2e-3)


def test_fixed_alpha_converges_only_near_minimum():
    program = compile_spec(**build_function("(c - 2)**2 + 1", c={"init": 0}), oracle="backprop", alpha=0.1)
    weights = program.init(jax.random.key(0))
    assert program.solve(weights, tol=1e-4, settings={"alpha": 1e-7}).status == "max_steps"
    solution = program.solve(weights, tol=1e-4, settings={"alpha": 0.1})
    assert solution.status == "converged" and solution.cost < 1 + 1.1e-4


@pytest.mark.parametrize(("oracle", "dtype"), [("dual", "float32"), ("direct", "float64"), ("backprop", "float64")])
def test_rescaling_weights_and_cost_changes_neither_status_nor_solution(oracle, dtype):
    expression = "unit[3] * (unit[0] * a * exp(-unit[1] * k * s) + unit[2] * c - y)"
    spec = build_function(expression, a={"init": 0}, k={"init": 0, "bounds": [0, "inf"]}, c={"init": 0})
    spec |= {"inputs": {"s": {}, "y": {}, "unit": {"shape": [4]}}, "objective": {"op": "expr", "expr": "x**2"}}
    spec["nodes"][0]["from"] = ["s", "y", "unit"]
    program, random = compile_spec(**spec, oracle=oracle, dtype=dtype), np.random.default_rng(0)
    for _ in range(10):
        truth = random.uniform(0.5, 2, 3)
        measured = truth[0] * np.exp(-truth[1] * TIMES) + truth[2] + 0.02 * random.normal(size=len(TIMES))
        expected = optimize.curve_fit(lambda s, a, k, c: a * np.exp(-k * s) + c, TIMES, measured, truth)[0]
        unit = 10 ** random.uniform(-7, 7, 4)
        batch = {"s": TIMES, "y": measured, "unit": np.tile(unit, (len(TIMES), 1))}
        solution = program.solve({"model": dict(zip("akc", 1 / unit[:3], strict=True))}, batch, steps=2000)
        assert solution.status == "converged"
        np.testing.assert_allclose(unit[:3] * [solution.weights["model"][name] for name in "akc"], expected, rtol=2e-3)


def test_rescaling_controls_changes_neither_status_nor_trajectory():
    spec = build_control({"x": "v + unit[0] * u[0]", "v": "unit[1] * u[1]"}, "(x - 1)**2 + v**2", dt=0.1)
    spec["nodes"][0] |= {"controls": {"u": {"init": 0, "shape": [2]}}, "running_cost": "0.01 * sum((unit * u)**2)"}
    program = compile_spec(**spec, inputs={"unit": {"shape": [2]}})
    # The final state is linear in the controls, so the optimum is a ridge regression.
    jacobian = np.array(
        [np.column_stack([np.full(50, 0.1), 0.01 * np.arange(50)[::-1]]).ravel(), np.tile([0, 0.1], 50)]
    )
    expected = np.linalg.solve(jacobian.T @ jacobian + 0.01 * np.eye(100), jacobian[0]).reshape(50, 2)
    for unit in 10 ** np.random.default_rng(0).uniform(-9, 9, (5, 2)):
        solution = program.solve(program.init(jax.random.key(0)), {"unit": unit[None]})
        assert solution.status == "converged"
        np.testing.assert_allclose(unit * solution.weights["plant"]["u"], expected, atol=1e-3 * expected.max())
