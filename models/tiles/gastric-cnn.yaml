# The lesion stage of G-AI-TIL: InceptionResNetV2 on deconvolved H and E.
architecture: gastric_cnn
network:
  stains: he  # or rgb
  hidden: 1024
  frozen_layers: 10  # convolutions, from the input
training:
  learning_rate: 1.0e-4
  batch_size: 16
  schedule: step
  stop_on: loss
  max_epochs: 30
  patience: 8
  standardise: false
  mixed_precision: true
search:
  learning_rate: {low: 1.0e-5, high: 5.0e-4, log: true}
  frozen_layers: {choices: [0, 10, 40]}
  batch_size: {choices: [16, 32]}
