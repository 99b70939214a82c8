# The recipe of specs/fashion_mlp.yaml on other models, untuned, against Adam with 4 runs of tuning.
recipe-convnet: &contest
  spec: specs/convnet.yaml
  set:
    data: {source: idx, standardize: true, limit: 10000, validation: 0.05}
    data.path: /usr/share/datasets/fashion-mnist
    train: {steps: 300, batch_size: 100, evaluate_every: 100}
  methods:
    Adam:
      set:
        rules: {}
        optimizer: {name: adam, clip_norm: 1, learning_rate: {schedule: linear, start: 1e-3, end: 0, warmup: 20}}
      tune:
        optimizer.learning_rate.start: [1.5e-3, 3e-3, 6e-3, 12e-3]
    the recipe:
      set:
        rules: {weights: {rule: ibp, damping: 0.3, refresh: 120}}
        optimizer:
          name: sgd
          momentum: 0.8
          nesterov: true
          clip_norm: 1
          learning_rate: {schedule: linear, start: 0.5, end: 0, warmup: 20}

recipe-autoencoder:
  <<: *contest
  spec: experiments/specs/autoencoder.yaml
  set:
    data: {source: idx, limit: 30000, validation: 0.05}
    data.path: /usr/share/datasets/fashion-mnist
    train: {steps: 600, batch_size: 250, evaluate_every: 150}

recipe-transformer:
  <<: *contest
  spec: specs/transformer.yaml
  set: {data.validation: 0.1, train: {steps: 300, batch_size: 16, evaluate_every: 30, keep: best}}
