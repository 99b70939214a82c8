# Fit the Lotka-Volterra equations to measurements: four rates and the two first populations, by least squares.
# The data are the Hudson's Bay Company's counts of hare and lynx pelts from 1900 to 1920, in thousands.
name: lotka-volterra
dtype: float64
inputs:
  pelts: {shape: [20, 2]}
nodes:
  - name: years
    op: ode
    length: 20
    dt: 1
    integrator: rk4
    substeps: 8
    weights:
      birth: {init: 0.6, bounds: [0, 10]}
      predation: {init: 0.03, bounds: [0, 10]}
      growth: {init: 0.02, bounds: [0, 10]}
      death: {init: 0.7, bounds: [0, 10]}
      first: {shape: [2], init: [30, 4]}
    start: {hare: "first[0]", lynx: "first[1]"}
    derivatives:
      hare: (birth - predation * lynx) * hare
      lynx: (growth * hare - death) * lynx
    output: all                       # the state after each step: 1901 to 1920
objective:
  - {op: squared_error, target: pelts}
  - {op: expr, from: years.first, expr: "sum((first - [30, 4])**2) / 2"}    # 1900
oracle: dual
alpha: auto
data:
  source: arrays
  values:
    pelts: [                          # hare and lynx, from 1901
      [47.2, 6.1], [70.2, 9.8], [77.4, 35.2], [36.3, 59.4], [20.6, 41.7],
      [18.1, 19], [21.4, 13], [22, 8.3], [25.4, 9.1], [27.1, 7.4],
      [40.3, 8], [57, 12.3], [76.6, 19.5], [52.3, 45.7], [19.5, 51.1],
      [11.2, 29.7], [7.6, 15.8], [14.6, 9.7], [16.2, 10.1], [24.7, 8.6]]
