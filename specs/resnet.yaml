# A small residual net with batch norm. The convolutions and the last layer take `ibp` on their weights.
# It trains on 8×8 digits. The input's shape comes from the data, so other images take one override:
#   --set "data={source: idx, path: fashion-mnist, standardize: true}"
#   --set "data={source: cifar10, path: cifar-10-batches-bin, standardize: true}"
name: resnet
constants: {width: 16}
x-regress: &regress {weights: {rule: ibp, damping: 1}}
blocks:
  unit:
    nodes:
      - {op: conv, features: width, kernel_size: 3, bias: false, rules: *regress}
      - batch_norm
  residual:
    nodes:
      - {name: first, op: unit}
      - relu
      - {name: second, op: unit}
      - {op: add, from: [input, second]}
      - relu
nodes:
  - {name: stem, op: unit, from: image}
  - relu
  - {name: stage, op: residual, repeat: 2}
  - global_avg_pool
  - {name: logits, op: dense, features: 10, rules: *regress}
objective: {op: cross_entropy, target: label}
data: {source: digits}
optimizer: {name: sgd, momentum: 0.9, learning_rate: {schedule: linear, start: 0.3, end: 0}}
train: {epochs: 6, batch_size: 64}
