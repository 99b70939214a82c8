# AllCNN-C (Springenberg et al., 2015) on CIFAR-10, with Adam on `ibp` directions.
# Plain Adam is --set rules.weights=gbp.
name: cifar-allcnn
constants: {width: 96, dropout: 0.5}
rules:
  weights: {rule: ibp, damping: 1}
blocks:
  unit:
    parameters: {features: , size: 3, stride: 1, padding: same}
    nodes:
      - {op: conv, features: $features, kernel_size: $size, stride: $stride, padding: $padding, init: he_normal}
      - relu
  stage:
    parameters: {features: }
    nodes:
      - {name: keep, op: unit, features: $features, repeat: 2}
      - {name: halve, op: unit, features: $features, stride: 2}
      - {op: dropout, probability: dropout}
nodes:
  - {op: dropout, from: image, probability: 0.4 * dropout}
  - {name: early, op: stage, features: width}
  - {name: late, op: stage, features: 2 * width}
  - {name: last, op: unit, features: 2 * width, padding: valid}
  - {name: mix, op: unit, features: 2 * width, size: 1}
  - {name: classes, op: conv, features: 10, kernel_size: 1}
  - global_avg_pool
objective: {op: cross_entropy, target: label}
data: {source: cifar10, path: cifar-10-batches-bin, standardize: true, validation: 0.1, flip: true, crop: 4}
optimizer: {name: adam, learning_rate: {schedule: linear, start: 1e-3, end: 0}}
train: {epochs: 50, batch_size: 128}
