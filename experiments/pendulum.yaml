# Swing-up in 50 steps of each method, from small random torques. Each method is tuned over 24 settings.
pendulum-100: &contest
  spec: specs/pendulum.yaml
  tuning_seeds: 3
  set: &set
    dtype: float64
    oracle: backprop
    nodes.swing.controls.torque.init: {name: normal, scale: 0.1}
    train: {steps: 50, log_every: 1, evaluate_every: 50}
  methods:
    gradient descent:
      tune:
        alpha: [3, 4, 5, 6, 8, 10, 12, 15, 18, 20, 22, 24, 26, 30, 35, 40, 45, 50, 60, 70, 80, 100, 150, 200]
    Moreau gradient descent:
      set: {rules: {states: mbp, weights: mbp}, nodes.swing.rules.running_cost: mbp, objective.rule: mbp}
      tune:
        alpha: [10, 20, 40, 80]
        objective.rule.scale: [1e-4, 1e-2, 1]
        rules.states.scale: [1e-3, 1]
    ibp everywhere:
      set: {rules: {states: ibp, weights: ibp}}
      tune:
        alpha: [0.01, 0.03, 0.1, 0.3]
        rules.states.damping: [0.003, 0.01, 0.03]
        rules.weights.damping: [1e-3, 1e-2]
    direct:
      set: {oracle: {name: direct, iterations: 5}}
      tune: &alphas
        alpha: [10, 20, 30, 50, 70, 100, 200, 300, 500, 700, 1e3, 2e3, 3e3, 5e3, 7e3, 1e4, 2e4, 3e4, 5e4, 7e4, 1e5, 2e5, 5e5, 1e6]
    dual:
      set: {oracle: dual}
      tune: *alphas
    dual with alpha auto:
      set: {oracle: dual, alpha: auto}
    # With so large an α the subproblem is the problem itself, so this is 50 iterations of L-BFGS.
    L-BFGS:
      set: {oracle: {name: direct, solver: lbfgs, iterations: 50}, alpha: 1e12, train.steps: 1}

pendulum-50:
  <<: *contest
  set: {<<: *set, nodes.swing.length: 50, nodes.swing.dt: 0.04}
