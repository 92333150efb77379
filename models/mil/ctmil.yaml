# A transformer over tiles and their positions, with an auxiliary loss on the tiles.
architecture: ctmil
network:
  dim: 512
  layers: 6
  heads: 8
  hidden: 2048
  attention_dropout: 0.0  # the paper has 0.1, which rules out fused attention on a CPU
  dropout: 0.1
  feed_forward_dropout: 0.05
  auxiliary_weight: 1.0
training:
  learning_rate: 5.0e-5
  weight_decay: 1.0e-5
  max_epochs: 30
  patience: 5
  max_tiles: 4096
  mixed_precision: true
search:
  learning_rate: {low: 1.0e-5, high: 3.0e-4, log: true}
  weight_decay: {low: 1.0e-6, high: 1.0e-2, log: true}
