# A linear head on a frozen backbone, whose features are computed once.
architecture: frozen
network:
  augmented_copies: 1  # of each training tile, beside the tile itself
training:
  learning_rate: 3.0e-3
  weight_decay: 1.0e-3
  batch_size: 64
  schedule: one_cycle
  stop_on: loss
  max_epochs: 20
  patience: 8
search:
  learning_rate: {low: 1.0e-4, high: 3.0e-2, log: true}
  weight_decay: {low: 1.0e-6, high: 1.0e-1, log: true}
