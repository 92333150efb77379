# The lymphocyte stage of G-AI-TIL: three branches, trained from scratch.
architecture: g_til_cnn
network:
  stains: he  # or rgb
  fusion: learnt  # or equal
  channels: 64
  positive_weight: 3.0  # in the loss, against 1 for the other class
training:
  learning_rate: 5.0e-4
  batch_size: 16
  schedule: step
  stop_on: loss
  max_epochs: 30
  patience: 30
  standardise: false
search:
  learning_rate: {low: 1.0e-4, high: 3.0e-3, log: true}
  positive_weight: {low: 1.0, high: 5.0}
  batch_size: {choices: [8, 16, 32]}
