# ProxProp's ConvNet on CIFAR-10, with a logistic loss and `mbp` everywhere: Moreau SGD.
# `alpha` is the step size. experiments/moreau_sgd.yaml turns it into plain SGD for comparison.
name: cifar-convnet
rules: {states: mbp, weights: mbp}
nodes:
  - {op: conv, from: image, features: 16, kernel_size: 5}
  - relu
  - {name: first_pool, op: max_pool, rules: {states: mbp}}
  - {op: conv, features: 20, kernel_size: 5}
  - relu
  - {name: second_pool, op: max_pool, rules: {states: mbp}}
  - {op: conv, features: 20, kernel_size: 5}
  - relu
  - flatten
  - {name: logits, op: dense, features: 10}
objective: {op: cross_entropy, target: label, rule: mbp}
alpha: 0.1
data: {source: cifar10, path: cifar-10-batches-bin, standardize: true, validation: 0.1}
train: {epochs: 50, batch_size: 500}
