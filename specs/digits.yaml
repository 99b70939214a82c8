# Handwritten digits, with a rule for each block: `ibp` on every layer's weights, and `mbp` through the activations
# and the loss. The data comes with scikit-learn.
name: digits
inputs:
  image: {shape: [64]}
  label: {dtype: int}
rules:
  weights: {rule: ibp, damping: 0.1}
nodes:
  - {name: hidden, op: dense, features: 256}
  - {op: relu, rules: {states: mbp}}
  - {name: logits, op: dense, features: 10}
objective: {op: cross_entropy, target: label, rule: mbp}
data: {source: digits}
optimizer: {name: sgd, momentum: 0.9, learning_rate: {schedule: linear, start: 0.1, end: 0}}
train: {epochs: 20, batch_size: 128}
