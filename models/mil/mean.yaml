# The mean of a bag's features, then a linear classifier.
architecture: mean_pool
training:
  learning_rate: 1.0e-3
  weight_decay: 1.0e-4
search:
  learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}
  weight_decay: {low: 1.0e-6, high: 1.0e-1, log: true}
