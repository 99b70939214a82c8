# A tanh RNN that must recall the order of two early symbols. With tanh as a node of its own, the cell is affine.
name: temporal-order
nodes:
  - name: memory
    op: scan
    along: x
    carry_shape: 100
    body:
      - {op: concat, from: [carry, x]}
      - {name: cell, op: dense, features: 100, init: orthogonal}
      - {name: squash, op: tanh}
  - {name: logits, op: dense, features: 4}
objective: {op: cross_entropy, target: order}
data: {source: temporal_order, length: 120, examples: 10000, validation: 0.04, test: 0.1}
optimizer: {name: adam, learning_rate: 1e-4, clip_norm: 1}
train: {steps: 3000, batch_size: 20, evaluate_every: 250, keep: best}
