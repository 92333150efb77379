# Every layer is trained, on tiles that are augmented afresh each epoch.
architecture: finetuned
training:
  learning_rate: 1.0e-4
  weight_decay: 1.0e-5
  batch_size: 32
  stop_on: loss
  max_epochs: 20
  patience: 4
  standardise: false
  mixed_precision: true
search:
  learning_rate: {low: 1.0e-5, high: 1.0e-3, log: true}
  weight_decay: {low: 1.0e-6, high: 1.0e-2, log: true}
