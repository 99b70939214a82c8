# Swing up a pole on a cart that can push with at most 8 N. theta is 0 where the pole hangs down.
name: cartpole
dtype: float64
constants: {g: 9.81, cart: 1.0, pole: 0.3, arm: 0.5}
nodes:
  - name: swing
    op: ode
    length: 60
    dt: 0.04
    integrator: rk4
    start: {position: 0, velocity: 0, theta: 0, omega: 0}
    controls: {force: {init: 0, bounds: [-8, 8]}}
    let:
      acceleration: (force + pole * sin(theta) * (arm * omega**2 + g * cos(theta))) / (cart + pole * sin(theta)**2)
    derivatives:
      position: velocity
      velocity: acceleration
      theta: omega
      omega: -(acceleration * cos(theta) + g * sin(theta)) / arm
    running_cost: 1e-4 * force**2 + 1e-3 * position**2
objective: {op: expr, expr: "10 * (theta - pi)**2 + position**2 + omega**2 + velocity**2"}
oracle: dual
alpha: auto
train: {steps: 500}
