# One gated attention network with a score for each target. The original's inputs: --target origin,nature --covariates sex
architecture: toad
network:
  dim: 512
  hidden: 384
  dropout: 0.25
training:
  learning_rate: 1.0e-4
  weight_decay: 1.0e-5
  first_target_weight: 0.75
  mixed_precision: true
search:
  learning_rate: {low: 2.0e-5, high: 1.0e-3, log: true}
  weight_decay: {low: 1.0e-6, high: 1.0e-2, log: true}
  dropout: {low: 0.0, high: 0.5}
