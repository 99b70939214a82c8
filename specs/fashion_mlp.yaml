# An MLP on Fashion-MNIST with `ibp` on every layer's weights. It reaches a training loss of 0.05 in under 4 epochs.
# Debian's dataset-fashion-mnist puts the data at this path; elsewhere, pass --set data.path=FOLDER.
name: fashion-mlp
inputs:
  image: {shape: [28, 28]}
  label: {dtype: int}
rules:
  weights: {rule: ibp, damping: 0.15, refresh: 120}
nodes:
  - {op: flatten, from: image}
  # The weakest directions of raw pixels are noise. More damping here keeps the network from fitting it.
  - {name: hidden, op: dense, features: 512, rules: {weights: {rule: ibp, damping: 1, refresh: 120}}}
  - relu
  - {name: narrow, op: dense, features: 256}
  - relu
  - {name: logits, op: dense, features: 10}
objective: {op: cross_entropy, target: label}
data: {source: idx, path: /usr/share/datasets/fashion-mnist, standardize: true}
optimizer:
  name: sgd
  momentum: 0.8
  nesterov: true
  learning_rate: {schedule: linear, start: 0.5, end: 0, warmup: 20}
train: {steps: 860, batch_size: 250}
