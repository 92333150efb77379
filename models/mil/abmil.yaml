# Gated attention pooling of embedded tiles.
architecture: abmil
network:
  dim: 256
  hidden: 128
  dropout: 0.25
training:
  learning_rate: 1.0e-3
  weight_decay: 1.0e-4
search:
  learning_rate: {low: 5.0e-5, high: 3.0e-3, log: true}
  weight_decay: {low: 1.0e-6, high: 1.0e-1, log: true}
  dropout: {low: 0.0, high: 0.5}
