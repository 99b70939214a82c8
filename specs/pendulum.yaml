# Swing a pendulum up in two seconds. The least cost is 3.02128e-3.
name: pendulum
dtype: float64
constants: {g: 10, friction: 0.01}
nodes:
  - name: swing
    op: ode
    length: 100
    dt: 0.02
    start: {theta: 0, omega: 0}
    controls: {torque: {init: 0}}
    derivatives:
      theta: omega
      omega: -g * sin(theta) - friction * omega + torque
    running_cost: 1e-6 * torque**2
objective: {op: expr, expr: "(theta - pi)**2 + 0.1 * omega**2"}
oracle: dual
alpha: auto
train: {steps: 30}
