# CLAM with one attention branch.
architecture: clam
network:
  multi_branch: false
  dim: 512
  hidden: 256
  dropout: 0.25
  k: 8
  bag_weight: 0.7
training:
  learning_rate: 2.0e-4
  weight_decay: 1.0e-5
search:
  learning_rate: {low: 2.0e-5, high: 2.0e-3, log: true}
  weight_decay: {low: 1.0e-6, high: 1.0e-1, log: true}
  bag_weight: {low: 0.5, high: 0.95}
