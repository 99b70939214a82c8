# A deep autoencoder that squeezes an image through 30 numbers.
name: autoencoder
nodes:
  - {op: dense, from: image, features: 256}
  - relu
  - {op: dense, features: 128}
  - relu
  - {op: dense, features: 64}
  - relu
  - {name: code, op: dense, features: 30}
  - {op: dense, features: 64}
  - relu
  - {op: dense, features: 128}
  - relu
  - {op: dense, features: 256}
  - relu
  - {op: dense, features: 784}
objective: {op: squared_error, target: image}
data: {source: idx, path: /usr/share/datasets/fashion-mnist, validation: 0.1}
train: {epochs: 5, batch_size: 250}
