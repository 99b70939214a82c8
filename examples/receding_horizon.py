"""Swing a pendulum up and hold it there, planning one second ahead at every tick.

The real pendulum has friction that the model lacks, and it gets a shove. Each plan starts from the one before, so a
few solver steps a tick are enough, and one compile serves all ticks.
"""

import jax
import numpy as np

import moreau_compile as mc

MODEL = """
constants: {g: 10}
inputs: {now: {shape: [2]}}
nodes:
  - name: swing
    op: ode
    length: 20
    dt: 0.05
    start: {theta: "now[0]", omega: "now[1]"}
    controls: {torque: {init: 0, bounds: [-8, 8]}}
    derivatives: {theta: omega, omega: -g * sin(theta) + torque}
    running_cost: (theta - pi)**2 + 0.01 * omega**2 + 1e-3 * torque**2
objective: {op: expr, expr: "10 * (theta - pi)**2 + omega**2"}
oracle: dual
alpha: auto
"""


def real_pendulum(state: np.ndarray, torque: float) -> np.ndarray:
    for _ in range(10):
        theta, omega = state
        state = state + 0.005 * np.array([omega, -10 * np.sin(theta) - 0.2 * omega + torque])
    return state


program = mc.compile(mc.loads(MODEL))
plan = program.init(jax.random.key(0))
state, history = np.zeros(2), []
for tick in range(120):
    solution = program.solve(plan, {"now": state[None]}, steps=3)
    torques = np.asarray(solution.weights["swing"]["torque"])
    state = real_pendulum(state, torques[0]) + ([0, 2] if tick == 70 else 0)
    history.append((*state, torques[0]))
    # The warm start: what is left of this plan, with its last control repeated.
    plan = {"swing": {"torque": np.append(torques[1:], torques[-1])}}

for tick, (theta, omega, torque) in list(enumerate(history, 1))[9::10]:
    print(f"t = {0.05 * tick:.1f}   theta {theta:6.3f}   omega {omega:6.3f}   torque {torque:6.3f}")
