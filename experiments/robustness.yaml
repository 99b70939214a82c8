# Plain SGD at rate 1, so that α is the only step size. Nothing is tuned: all rules meet the same range of α.
robustness:
  spec: specs/fashion_mlp.yaml
  set:
    data: {source: idx, standardize: true, limit: 10000, validation: 0.05, test: 0}
    data.path: /usr/share/datasets/fashion-mnist
    nodes.hidden: {name: hidden, op: dense, features: 128}
    nodes.narrow.features: 64
    rules: {}
    optimizer: sgd
    train: {steps: 300, batch_size: 100, evaluate_every: 300, log_every: 100}
  rank: validation_accuracy
  vary:
    alpha: [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 1000, 1e4]
  methods:
    gbp: {}
    mbp everywhere:
      set: {rules: {states: mbp, weights: mbp}, objective.rule: mbp}
    ibp on weights:
      set: {rules.weights: ibp}
    ibp on weights, mbp on the loss:
      set: {rules.weights: ibp, objective.rule: mbp}
    ibp on weights and states (renormalized), mbp on the loss:
      set: {rules: {weights: ibp, states: {rule: ibp, renormalize: true}}, objective.rule: mbp}
