"""The `direct` and `dual` oracles against SciPy's Moreau gradient, and one `dual` iteration against its definition."""

import jax
import numpy as np
import pytest
import reference as ref
from reference import assert_close, compiled, normal, random_weights

PENDULUM = """
    alpha: 3
    oracle: $oracle
    nodes:
      - name: swing
        op: ode
        length: 6
        dt: 0.2
        start: {theta: 0.3, omega: 0}
        controls: {torque: {bounds: $bounds}}
        derivatives: {theta: omega, omega: torque - 3 * sin(theta)}
        running_cost: 0.01 * torque**2 + 0.05 * (theta - 1)**2
    objective: {op: expr, expr: (theta - 2)**2 + 0.1 * omega**2}
"""
BOUNDS = [-0.3, 0.8]
TORQUES = np.array([0.5, -0.6, 0.1, 0.8, 0.0, 1.0])
LINEAR_SOLVES = ["dense", "riccati", "cg"]


def pendulum_errors(torques):
    """The cost is the sum of their squares."""
    theta, omega, errors = 0.3, 0.0, []
    for torque in torques:
        theta, omega = theta + 0.2 * omega, omega + 0.2 * (torque - 3 * np.sin(theta))
        errors += [0.1 * torque, 0.05**0.5 * (theta - 1)]
    return np.array([*errors, theta - 2, 0.1**0.5 * omega])


def pendulum_cost(torques):
    return np.sum(pendulum_errors(torques) ** 2)


def swing(oracle, bounds=None):
    _, directions = compiled(PENDULUM, oracle=oracle, bounds=bounds).value_and_directions(
        {"swing": {"torque": TORQUES}}
    )
    return directions["swing"]["torque"]


@pytest.mark.parametrize("bounds", [None, BOUNDS], ids=["free", "bounded"])
@pytest.mark.parametrize(
    "oracle",
    [{"name": "direct"}, {"name": "direct", "solver": "newton"}, {"name": "dual", "iterations": 50}],
    ids=["direct", "direct-newton", "dual"],
)
def test_an_oracle_converges_to_the_moreau_gradient(oracle, bounds):
    assert_close(swing(oracle, bounds), ref.moreau_gradient(pendulum_cost, TORQUES, 3, *bounds or ()))


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVES)
def test_one_dual_iteration_is_a_gauss_newton_step(linear_solver):
    jacobian = ref.jacobian(pendulum_errors, TORQUES)
    expected = np.linalg.solve(np.eye(6) + 6 * jacobian.T @ jacobian, 6 * jacobian.T @ pendulum_errors(TORQUES))
    assert_close(swing({"name": "dual", "linear_solver": linear_solver}), expected)


@pytest.mark.parametrize("linear_solver", ["riccati", "cg"])
def test_one_dual_iteration_solves_its_model_within_the_bounds(linear_solver):
    start = TORQUES.clip(*BOUNDS)
    errors, jacobian = pendulum_errors(start), ref.jacobian(pendulum_errors, start)
    expected = ref.moreau_gradient(lambda u: np.sum((errors + jacobian @ (u - start)) ** 2), TORQUES, 3, *BOUNDS)
    assert_close(swing({"name": "dual", "linear_solver": linear_solver}, BOUNDS), expected)


@pytest.mark.parametrize(
    "oracle",
    [{"name": "direct"}, *({"name": "dual", "iterations": 80, "linear_solver": name} for name in ("dense", "cg"))],
    ids=["direct", "dual-dense", "dual-cg"],
)
def test_a_network_with_padding_a_tie_a_frozen_node_and_a_penalty(oracle):
    spec = """
        inputs: {x: {shape: [2]}, label: {dtype: int}}
        oracle: $oracle
        nodes:
          - {name: first, op: dense, features: 2, activation: tanh, from: x}
          - {name: fixed, op: position, frozen: true}
          - {op: dense, features: 2, tie: first}
        objective:
          - {op: cross_entropy, target: label}
          - {op: squared_error, from: first.kernel, coefficient: 0.2}
    """
    program = compiled(spec, oracle=oracle)
    weights, batch = random_weights(program), normal(0, x=(4, 2)) | {"label": np.array([0, 1, 1, 0])}

    def cost(own):
        logits = ref.dense(own, ref.shifted(weights["fixed"], ref.dense_tanh(own, batch["x"][:3])))
        return ref.cross_entropy(logits, batch["label"][:3]).sum() + 0.1 * np.sum(own["kernel"] ** 2)

    expected = {"first": ref.moreau_gradient(cost, weights["first"], 1.0), "fixed": {"table": np.zeros(2)}}
    assert_close(
        program.value_and_directions(weights, batch, mask=np.arange(4) < 3), (cost(weights["first"]), expected)
    )


INTEGRATOR = """
    alpha: 0.05
    oracle: {name: dual, linear_solver: $solver}
    nodes:
      - {op: ode, length: 4, dt: 0.5, start: {x: $start}, controls: {u: {}}, derivatives: {x: u}, running_cost: $cost}
    objective: {op: expr, expr: x**2}
"""


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVES)
def test_dual_repairs_the_joint_curvature_with_its_cross_term(linear_solver):
    program = compiled(INTEGRATOR, solver=linear_solver, start=1, cost="x**2 + u**2 + 4*x*u")
    controls, reach = TORQUES[:4], 0.5 * np.tri(4)
    states = 1 + reach @ controls
    slope = reach.T @ (2 * states + 4 * controls) + 2 * controls + 4 * states + 2 * states[-1] * reach[-1]
    # [[2, 4], [4, 2]] has the eigenvalues 6 and −2, and without the second it is 3 everywhere.
    curvature = 3 * (reach + np.eye(4)).T @ (reach + np.eye(4)) + 2 * np.outer(reach[-1], reach[-1])
    _, directions = program.value_and_directions({"ode": {"u": controls}})
    assert_close(directions["ode"]["u"], np.linalg.solve(np.eye(4) + 0.05 * curvature, 0.05 * slope))


@pytest.mark.parametrize(
    "method",
    [
        "oracle: direct",
        *(f"oracle: {{name: dual, linear_solver: {name}}}" for name in LINEAR_SOLVES),
        "rules: {states: mbp, weights: ibp}",
        "rules: {states: {rule: ibp, renormalize: true}, weights: mbp}",
    ],
)
def test_a_problem_that_starts_at_its_goal_has_zero_directions(method):
    spec = f"""
        {method}
        nodes:
          - {{op: ode, length: 3, dt: 1, start: {{x: 0}}, controls: {{u: }}, derivatives: {{x: u - sin(x)}},
             running_cost: u**2}}
        objective: {{op: expr, expr: x**2}}
    """
    result = compiled(spec).apply({"ode": {"u": np.zeros(3)}})
    assert not ref.ravel(result[:2]).any()
    assert all(report.residual == 0 and not report.unbounded for report in result.reports.values())


def test_dual_backtracks_where_the_full_step_would_cycle():
    spec = """
        alpha: 1000
        oracle: {name: dual, iterations: 40}
        nodes: [{op: expr, expr: atan(w), weights: {w: {}}}]
        objective: {op: squared_error}
    """
    _, directions = compiled(spec).value_and_directions({"expr": {"w": 3.0}})
    assert_close(directions["expr"]["w"], ref.moreau_gradient(lambda w: np.arctan(w) ** 2 / 2, np.array(3.0), 1000))


def test_the_riccati_sweep_takes_vector_controls_and_nodes_after_the_loop():
    spec = """
        inputs: {x: {shape: [2]}}
        oracle: {name: dual, linear_solver: $solver}
        nodes:
          - {op: scan, length: 3, shared: false, body: [{op: dense, features: 2, activation: tanh}, position]}
          - {op: dense, features: 3, frozen: true}
        objective: {op: squared_error}
    """
    swept, dense = (compiled(spec, solver=name) for name in ("riccati", "dense"))
    weights, batch = random_weights(dense), normal(0, x=(1, 2))
    assert_close(swept.value_and_directions(weights, batch), jax.device_get(dense.value_and_directions(weights, batch)))


@pytest.mark.parametrize("oracle", ["direct", {"name": "dual", "iterations": 50}], ids=["direct", "dual"])
def test_a_recurrent_net_with_dropout_reaches_a_stationary_point_of_the_subproblem(oracle):
    spec = """
        inputs: {x: {shape: [3, 2]}}
        alpha: 0.2
        oracle: $oracle
        nodes:
          - {op: rnn, features: 2}
          - {op: scan, length: 2, body: [position, {op: dropout, probability: 0.2}]}
        objective: {op: squared_error}
    """
    program, key = compiled(spec, oracle=oracle), jax.random.key(0)
    weights, batch = random_weights(program), normal(0, x=(2, 3, 2))
    move = jax.device_get(program.value_and_directions(weights, batch, key=key)[1])
    gradient = jax.jit(jax.grad(program.objective))(jax.tree.map(np.subtract, weights, move), batch, key=key)
    assert_close(move, jax.tree.map(lambda leaf: 0.2 * np.asarray(leaf), gradient))
