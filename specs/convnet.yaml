# The small ConvNet of ProxProp (Frerix et al., ICLR 2018), with exact `ibp` on every layer's weights.
# It trains on 8×8 digits. The input's shape comes from the data, so other images take one override:
#   --set "data={source: idx, path: fashion-mnist, standardize: true}"
#   --set "data={source: cifar10, path: cifar-10-batches-bin, standardize: true}"
name: convnet
rules:
  weights: {rule: ibp, damping: 1}
nodes:
  - {op: conv, from: image, features: 16, kernel_size: 5}
  - relu
  - max_pool
  - {op: conv, features: 20, kernel_size: 5}
  - relu
  - max_pool
  - {op: conv, features: 20, kernel_size: 5}
  - relu
  - flatten
  - {name: logits, op: dense, features: 10}
objective: {op: cross_entropy, target: label}
data: {source: digits}
optimizer: {name: sgd, momentum: 0.9, learning_rate: {schedule: linear, start: 0.1, end: 0}}
train: {epochs: 10, batch_size: 64}
