"""The shipped control and fitting problems, against SciPy on costs written out by hand."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize

import moreau_compile as mc

SPECS = Path(__file__).parent.parent / "specs"


def converged(name, folder):
    run = mc.run(SPECS / f"{name}.yaml", out=folder / "run", report=False)
    assert run.summary["status"] == "converged"
    return run


def test_the_pendulum_reaches_its_optimum_with_no_tuning():
    program = mc.compile(mc.load(SPECS / "pendulum.yaml"))
    solution = program.solve(program.init(jax.random.key(0)))
    torques = np.asarray(solution.weights["swing"]["torque"])
    theta = omega = 0.0
    for torque in torques:
        theta, omega = theta + 0.02 * omega, omega + 0.02 * (-10 * np.sin(theta) - 0.01 * omega + torque)
    cost = (theta - np.pi) ** 2 + 0.1 * omega**2 + 1e-6 * torques @ torques
    assert cost == pytest.approx(3.02128e-3, rel=1e-5)
    assert (solution.status, solution.cost) == ("converged", pytest.approx(cost, rel=1e-10))


def cartpole_rates(state, force, g=9.81, cart=1.0, pole=0.3, arm=0.5):
    """From the mass matrix of Lagrange's equations, which the spec has already inverted."""
    _, velocity, theta, omega = state
    coupling = pole * arm * jnp.cos(theta)
    masses = jnp.array([[cart + pole, coupling], [coupling, pole * arm**2]])
    forces = jnp.array([force + pole * arm * omega**2 * jnp.sin(theta), -pole * g * arm * jnp.sin(theta)])
    linear, angular = jnp.linalg.solve(masses, forces)
    return jnp.array([velocity, linear, omega, angular])


def cartpole_cost(forces, dt=0.04):
    def step(state, force):
        k1 = cartpole_rates(state, force)
        k2 = cartpole_rates(state + dt / 2 * k1, force)
        k3 = cartpole_rates(state + dt / 2 * k2, force)
        state += dt / 6 * (k1 + 2 * k2 + 2 * k3 + cartpole_rates(state + dt * k3, force))
        return state, 1e-4 * force**2 + 1e-3 * state[0] ** 2

    last, running = jax.lax.scan(step, jnp.zeros(4), forces)
    position, velocity, theta, omega = last
    return running.sum() + 10 * (theta - np.pi) ** 2 + position**2 + velocity**2 + omega**2, last


def test_the_cartpole_swings_up_within_its_limits_as_cheaply_as_by_scipy(tmp_path):
    run = converged("cartpole", tmp_path)
    forces = run.weights["swing"]["force"]
    evaluate = jax.jit(jax.value_and_grad(cartpole_cost, has_aux=True))
    (cost, last), _ = jax.device_get(evaluate(forces))
    assert run.summary["train_loss"] == pytest.approx(cost, rel=1e-9)
    assert 8 - 1e-12 < np.abs(forces).max() <= 8
    np.testing.assert_allclose(last, [0, 0, np.pi, 0], atol=0.05)

    def cost_and_gradient(at):
        (value, _), gradient = jax.device_get(evaluate(at))
        return value, gradient

    # From rest SciPy may end in another basin. From our answer it shows that nothing is left to gain in this one.
    for start in (np.zeros(60), np.asarray(forces)):
        peer = optimize.minimize(cost_and_gradient, start, jac=True, method="L-BFGS-B", bounds=[(-8, 8)] * 60)
        assert peer.success and cost <= 1.01 * peer.fun


def test_the_lotka_volterra_fit_is_scipys(tmp_path):
    run = converged("lotka_volterra", tmp_path)
    pelts = np.reshape(run.source.values["pelts"], (20, 2))

    def misfits(unknowns):
        birth, predation, growth, death, *first = unknowns

        def rates(populations, _):
            hare, lynx = populations
            return birth * hare - predation * hare * lynx, growth * hare * lynx - death * lynx

        counts = integrate.odeint(rates, first, np.arange(21), rtol=1e-12, atol=1e-12)
        return (counts - [[30, 4], *pelts]).ravel()

    peer = optimize.least_squares(misfits, [0.6, 0.03, 0.02, 0.7, 30, 4], x_scale="jac", diff_step=1e-6, ftol=1e-12)
    fitted = run.weights["years"]
    found = np.hstack([fitted[name] for name in ("birth", "predation", "growth", "death", "first")])
    # The spec takes eight fixed Runge-Kutta steps a year, and SciPy integrates exactly.
    np.testing.assert_allclose(found, peer.x, rtol=1e-4)
    assert run.summary["train_loss"] == pytest.approx(peer.cost, rel=1e-4)
