# The usual models side by side, on bags that you already have.
#   histoflow study from-bags --table T.csv --features BAGS --target lnm --development internal
description: Multiple-instance models and their baselines, on existing tile features.
models:
  ctmil:
    set: {dim: 128, hidden: 512, learning_rate: 2.0e-4}
  amil:
  abmil:
  clam-sb:
  mean:
  max:
  patch:
  avgpool:
  prop:

ensembles:
  ensemble: [ctmil, amil, abmil]
