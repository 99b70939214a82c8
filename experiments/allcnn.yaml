# Adam on gradients against Adam on `ibp` directions, on a narrow AllCNN-C. Each has 4 runs of tuning.
allcnn:
  spec: specs/paper/cifar_allcnn.yaml
  set:
    data: {source: idx, standardize: true, limit: 10000, validation: 0.03}
    data.path: /usr/share/datasets/fashion-mnist
    constants: {width: 12, dropout: 0.1}
    train: {steps: 400, batch_size: 50, evaluate_every: 200}
  methods:
    Adam:
      set: {rules.weights: gbp}
      tune:
        optimizer.learning_rate.start: [4e-3, 8e-3, 16e-3, 32e-3]
    Adam with ibp on weights:
      tune:
        optimizer.learning_rate.start: [4e-3, 12e-3]
        rules.weights.damping: [1, 10]
