# The default: five gated-attention networks, each stopped early on its own fifth of the patients, and their mean.
like: abmil
training:
  inner_folds: 5
  averaged_epochs: 3
  tile_dropout: 0.5
  max_tiles: 2048
  stop_on: loss
  patience: 4
search:
  learning_rate: {low: 2.0e-4, high: 3.0e-3, log: true}
  weight_decay: {low: 1.0e-5, high: 3.0e-2, log: true}
  dropout: {low: 0.0, high: 0.5}
  tile_dropout: {low: 0.0, high: 0.8}
