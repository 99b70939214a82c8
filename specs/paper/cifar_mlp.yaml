# The MLP of Roulet and Harchaoui's CIFAR-10 experiment, with a squared loss and `mbp` everywhere: Moreau SGD.
# `alpha` is the step size. Plain SGD is --set rules={} --set objective.rule=gbp.
name: cifar-mlp
constants: {width: 4000}
rules: {states: mbp, weights: mbp}
nodes:
  - {op: flatten, from: image}
  - {op: dense, features: width}
  - relu
  - {op: dense, features: width / 4}
  - relu
  - {op: dense, features: width}
  - relu
  - {name: scores, op: dense, features: 10}
objective: {op: squared_error, target: label, rule: mbp}
alpha: 0.03
data: {source: cifar10, path: cifar-10-batches-bin, standardize: true, validation: 0.1}
train: {epochs: 50, batch_size: 500}
