# Seconds until the loss over all 60,000 training images is 0.05. Each method has 8 runs of tuning, on that time alone.
# Every rate warms up for 20 steps and then falls to zero, so the run's length is tuned with it.
time-to-loss:
  spec: specs/fashion_mlp.yaml
  set: {data.path: /usr/share/datasets/fashion-mnist}
  until: train_loss=0.05
  methods:
    ibp:
      set: {train.evaluate_every: 60}
      tune:
        optimizer.learning_rate.start: [0.35, 0.5]
        rules.weights.damping: [0.15, 0.3]
        train.steps: [840, 960]
    Adam:
      set: &gradients
        rules: {}
        nodes.hidden.rules: {}
        optimizer: {name: adam, learning_rate: &falling {schedule: linear, start: 1, end: 0, warmup: 20}}
        train.evaluate_every: 360
      tune:
        optimizer.learning_rate.start: [1.3e-3, 2.2e-3]
        optimizer.b2: [0.95, 0.999]
        train.steps: [4320, 5400]
    Nesterov SGD:
      set:
        <<: *gradients
        optimizer: {name: sgd, nesterov: true, momentum: 0.9, learning_rate: *falling}
      tune:
        optimizer.learning_rate.start: [0.05, 0.075, 0.11, 0.16]
        train.steps: [4320, 5400]
    Muon:
      set:
        <<: *gradients
        optimizer: {name: muon, learning_rate: *falling}
        train.evaluate_every: 60
      tune:
        optimizer.learning_rate.start: [0.015, 0.022, 0.033, 0.05]
        train.steps: [660, 780]
