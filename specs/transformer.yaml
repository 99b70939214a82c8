# A small causal transformer that predicts the next character of a short story.
# The attention node has no weights: dense nodes hold its projections, where `ibp` has a closed form.
# The story is model-written. For another text, set data.path, and constants.characters to at least the number of distinct characters.
name: transformer
constants: {width: 32, characters: 64}
rules:
  weights: {rule: ibp, damping: 1}
blocks:
  layer:
    nodes:
      - layer_norm
      - {name: queries_keys_values, op: dense, features: 3 * width}
      - {op: attention, heads: 4, project: false}
      - {name: heard, op: dense, features: width}
      - {name: middle, op: add, from: [input, heard]}
      - layer_norm
      - {name: widen, op: dense, features: 2 * width}
      - gelu
      - {name: narrow, op: dense, features: width}
      - {op: add, from: [middle, narrow]}
nodes:
  - {op: embedding, from: tokens, vocabulary: characters, features: width}
  - position
  - {name: layers, op: layer, repeat: 2}
  - layer_norm
  - {name: logits, op: dense, features: characters}
objective: {op: cross_entropy, target: next}
data: {source: text, path: data/ferry.txt, length: 32, stride: 4, test: 0.1}
optimizer: {name: adam, learning_rate: {schedule: linear, start: 1e-2, end: 0}}
train: {steps: 150, batch_size: 16}
