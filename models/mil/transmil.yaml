# Two blocks of Nystrom attention with a convolutional position encoding between them.
architecture: transmil
network:
  dim: 512
  heads: 8
  landmarks: 256
  dropout: 0.1
training:
  optimiser: lookahead_radam
  learning_rate: 2.0e-4
  weight_decay: 1.0e-5
  batch_size: 2
  max_epochs: 30
  patience: 5
search:
  learning_rate: {low: 2.0e-5, high: 1.0e-3, log: true}
  weight_decay: {low: 1.0e-6, high: 1.0e-2, log: true}
