"""The pendulum by `program.solve` and by optax's L-BFGS, each for the fewest steps that come within 1%."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import moreau_compile as mc
from benchmarks.timing import Contender, compiled

SPEC = Path(__file__).parents[1] / "specs" / "pendulum.yaml"
SECONDS = 2.0
MARGIN = 1.01


def _cost(torques: jax.Array) -> jax.Array:
    dt = SECONDS / len(torques)

    def advance(state: jax.Array, torque: jax.Array) -> tuple[jax.Array, None]:
        theta, omega = state
        return jnp.stack([theta + dt * omega, omega + dt * (-10 * jnp.sin(theta) - 0.01 * omega + torque)]), None

    theta, omega = jax.lax.scan(advance, jnp.zeros(2), torques)[0]
    return (theta - jnp.pi) ** 2 + 0.1 * omega**2 + 1e-6 * jnp.sum(torques**2)


def _lbfgs(torques: jax.Array, steps: jax.Array) -> jax.Array:
    optimizer, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(_cost)

    def advance(_: jax.Array, state: Any) -> Any:
        torques, memory = state
        value, grad = value_and_grad(torques, state=memory)
        updates, memory = optimizer.update(grad, memory, torques, value=value, grad=grad, value_fn=_cost)
        return torques + updates, memory

    return _cost(jax.lax.fori_loop(0, steps, advance, (torques, optimizer.init(torques)))[0])


def _fewest_steps(cost_after: Callable[[int], Any], goal: float) -> int:
    return next(steps for steps in count(1) if cost_after(steps) <= goal)


def pendulum(horizon: int) -> tuple[Contender, Contender]:
    """Call this, and run what it returns, in 64-bit mode."""
    program = mc.compile(mc.load(SPEC, {"nodes.swing.length": horizon, "nodes.swing.dt": SECONDS / horizon}))
    weights, torques, lbfgs = program.init(jax.random.key(0)), jnp.zeros(horizon), jax.jit(_lbfgs)
    goal = MARGIN * min(program.solve(weights, steps=100).cost, lbfgs(torques, 500))
    ours = _fewest_steps(lambda steps: program.solve(weights, steps=steps).cost, goal)
    theirs = _fewest_steps(lambda steps: lbfgs(torques, steps), goal)
    return Contender(lambda: program.solve(weights, steps=ours)), compiled(_lbfgs, torques, theirs)
