# SGD against Moreau SGD, which is `mbp` everywhere. Each method has 4 runs of tuning.
mlp:
  spec: specs/paper/cifar_mlp.yaml
  set: &fashion
    data.source: idx
    data.path: /usr/share/datasets/fashion-mnist
    data.limit: 30000
    data.validation: 0.05
    constants: {width: 1000}
    train: {steps: 400, batch_size: 250, evaluate_every: 100}
  methods:
    SGD:
      set: {rules: {}, objective.rule: gbp}
      tune: &alphas {alpha: [0.01, 0.02, 0.035, 0.06]}
    Moreau SGD:
      tune: *alphas
    Moreau SGD at α = 1, with a rate:
      set: {alpha: 1}
      tune: {optimizer.learning_rate: [0.02, 0.04, 0.07, 0.12]}

convnet:
  spec: specs/paper/cifar_convnet.yaml
  set: {<<: *fashion, data.limit: 10000, train: {steps: 300, batch_size: 100, evaluate_every: 100}}
  methods:
    SGD:
      set: {rules: {}, objective.rule: gbp, nodes.first_pool.rules: {}, nodes.second_pool.rules: {}}
      tune: &larger {alpha: [0.03, 0.06, 0.12, 0.25]}
    Moreau SGD:
      tune: *larger
    Moreau SGD at α = 1, with a rate:
      set: {alpha: 1}
      tune: {optimizer.learning_rate: [0.04, 0.08, 0.16, 0.32]}
