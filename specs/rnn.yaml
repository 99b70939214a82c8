# A tanh RNN that must recall the order of two early symbols in a sequence of 40.
# The cell is written out as a scan, with tanh as a node of its own. Its dense node is then affine, so `ibp` on its
# weights is one exact ridge regression over all steps. `{op: rnn, features: 64}` is the same function as one node.
name: rnn
inputs:
  symbols: {shape: [40, 6]}
  order: {dtype: int}
nodes:
  - name: memory
    op: scan
    along: symbols
    carry_shape: 64
    body:
      - {op: concat, from: [carry, symbols]}
      - {name: cell, op: dense, features: 64, init: orthogonal, rules: {weights: {rule: ibp, damping: 1}}}
      - tanh
  - {name: logits, op: dense, features: 4}
objective: {op: cross_entropy, target: order}
data: {source: temporal_order, length: 40, examples: 10000}
optimizer: {name: sgd, momentum: 0.9, learning_rate: 0.02, clip_norm: 1}
train: {steps: 600, batch_size: 20}
