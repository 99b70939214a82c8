"""The `ode` short form, against SciPy's integrator and against its steps written out."""

import numpy as np
import pytest
import reference as ref
from reference import GBP, IBP, MBP, assert_close, compiled, normal, random_weights
from scipy import integrate

FORCED = """
    constants: {stiffness: 4}
    inputs: {origin: {shape: [2]}, wind: {shape: [5]}}
    nodes:
      - name: spring
        op: ode
        dt: 0.1
        integrator: $integrator
        substeps: $substeps
        along: wind
        output: all
        start: {place: origin, speed: [0, 1]}
        controls: {push: {shape: [2]}}
        weights: {drag: {}}
        let: {pull: -stiffness * place, force: pull + push + wind * sin(3 * t)}
        derivatives: {place: speed, speed: force - drag * speed}
    objective: {op: expr, expr: "place[-1]**2"}
"""


@pytest.mark.parametrize(
    ("integrator", "substeps", "tolerance"), [("rk4", 1, 1e-4), ("rk4", 10, 1e-8), ("euler", 500, 1e-3)]
)
def test_a_trajectory_is_scipys(integrator, substeps, tolerance):
    program = compiled(FORCED, integrator=integrator, substeps=substeps)
    weights, batch = random_weights(program), normal(0, origin=(1, 2), wind=(1, 5))
    own, states = weights["spring"], [np.append(batch["origin"], [0, 1])]

    def velocity(time, state, push, wind):
        return np.append(state[2:], -4 * state[:2] + push + wind * np.sin(3 * time) - own["drag"] * state[2:])

    for step, held in enumerate(zip(own["push"], batch["wind"][0], strict=True)):
        span = (0.1 * step, 0.1 * step + 0.1)
        states.append(integrate.solve_ivp(velocity, span, states[-1], args=held, rtol=1e-12, atol=1e-12).y[:, -1])
    assert_close(program.forward(weights, batch)[0], np.array(states[1:]), tolerance)


@pytest.mark.parametrize(("states", "weights", "running"), [(MBP, MBP, GBP), (IBP, IBP, GBP), (GBP, IBP, MBP)])
def test_controls_shared_weights_and_a_running_cost_follow_the_method(states, weights, running):
    spec = """
        inputs: {goal: {shape: [3]}}
        alpha: 0.3
        nodes:
          - name: cart
            op: ode
            dt: 0.2
            along: goal
            start: {s: origin}
            controls: {u: {}}
            weights: {gain: {}, origin: {}}
            derivatives: {s: gain * u - sin(s) + t}
            running_cost: (s - goal)**2 + t * u**2
            rules: {states: $states, weights: $weights, running_cost: $running}
        objective: {op: expr, expr: (s - 1)**2}
    """
    program = compiled(spec, states=states, weights=weights, running=running)
    own, batch = random_weights(program), normal(0, goal=(2, 3))
    tape, read = ref.Tape(own, 0.3), []
    for goals in batch["goal"]:
        state = tape.node(lambda w: w["origin"], owner="cart", weights=weights)
        for step, goal in enumerate(goals):
            state = tape.node(
                lambda w, s, n=step: s + 0.2 * (w["gain"] * w["u"][n] - np.sin(s) + 0.2 * n),
                state, owner="cart", states=states, weights=weights,
            )  # fmt: skip
            read.append(control := ref.Value(own["cart"]["u"][step], depends_on_weights=True))
            tape.term(
                lambda s, u, to, t: (s - to) ** 2 + t * u**2, state, control, goal, 0.2 * step + 0.2, rule=running
            )
        tape.term(lambda s: (s - 1) ** 2, state)
    loss, directions = tape.finish(1 / 2)
    directions["cart"]["u"] += np.reshape([control.costate for control in read], (2, 3)).mean(0)
    assert_close(program.value_and_directions(own, batch), (loss, directions))


def test_masked_measurements_end_the_trajectory_and_its_cost():
    spec = """
        inputs: {seen: {shape: [4], mask: present}, present: {shape: [4], dtype: bool}}
        nodes:
          - {op: ode, dt: 1, along: seen, start: {s: 1}, weights: {a: {}}, derivatives: {s: a}, running_cost: s / seen}
        objective: {op: expr, expr: s}
    """
    batch = {"seen": np.array([[3.0, 5.0, np.nan, np.nan]]), "present": np.array([[1, 1, 0, 0]], bool)}
    found = compiled(spec).value_and_directions({"ode": {"a": 2.0}}, batch)
    assert_close(found, (3 / 3 + 5 / 5 + 5, {"ode": {"a": 1 / 3 + 2 / 5 + 2}}))


def test_under_backprop_bounded_controls_are_projected_after_each_update():
    spec = """
        nodes:
          - {op: ode, length: 2, dt: 1, start: {s: 0}, controls: {u: {bounds: [-1, 0.5]}}, derivatives: {s: u}}
        objective: {op: expr, expr: (s - 5)**2}
        alpha: 0.1
    """
    solution = compiled(spec).solve({"ode": {"u": np.array([-1.0, 0.0])}}, steps=1)
    assert_close(solution.weights, {"ode": {"u": np.array([0.2, 0.5])}})
