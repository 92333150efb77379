# Attention pooling with a learnt temperature.
architecture: amil
network:
  hidden: 128
  dropout: 0.25
training:
  learning_rate: 1.0e-3
  weight_decay: 1.0e-2
search:
  learning_rate: {low: 1.0e-4, high: 5.0e-3, log: true}
  weight_decay: {low: 1.0e-6, high: 1.0e-1, log: true}
  dropout: {low: 0.0, high: 0.5}
  hidden: {choices: [64, 128, 256]}
