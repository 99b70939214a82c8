# AllCNN-C (Springenberg et al., 2015), written with blocks. Adam takes `ibp` directions in place of gradients.
# It trains on 8×8 digits. The input's shape comes from the data, so other images take one override:
#   --set "data={source: idx, path: fashion-mnist, standardize: true}"
#   --set "data={source: cifar10, path: cifar-10-batches-bin, standardize: true}"
# The published network has --set constants.width=96 --set constants.dropout=0.5.
name: allcnn
constants: {width: 12, dropout: 0.1}
rules:
  weights: {rule: ibp, damping: 1, refresh: 20}
blocks:
  unit:
    parameters: {features: , size: 3, stride: 1}
    nodes:
      - {op: conv, features: $features, kernel_size: $size, stride: $stride, init: he_normal}
      - relu
  stage:
    parameters: {features: }
    nodes:
      - {name: keep, op: unit, features: $features, repeat: 2}
      - {name: halve, op: unit, features: $features, stride: 2}
      - {op: dropout, probability: dropout}
nodes:
  - {name: early, op: stage, from: image, features: width}
  - {name: late, op: stage, features: 2 * width}
  - {name: last, op: unit, features: 2 * width}
  - {name: mix, op: unit, features: 2 * width, size: 1}
  - {name: classes, op: conv, features: 10, kernel_size: 1}
  - global_avg_pool
objective: {op: cross_entropy, target: label}
data: {source: digits, standardize: true}
optimizer: {name: adam, learning_rate: {schedule: linear, start: 5e-3, end: 0}}
train: {epochs: 10, batch_size: 64}
