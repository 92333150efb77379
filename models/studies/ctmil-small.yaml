# The CTMIL paper's design at a size for a CPU: open backbones, a frozen detector and narrow transformers.
#   histoflow study ctmil-small --table T.csv --slides SLIDES --tiles TILES --target subtype
description: A small version of the CTMIL study, with open backbones and narrow transformers.
extraction: {tile_px: 512, mpp: 0.5, stain: macenko}
detector:
  models: [resnet18, resnet50]
backbones: [resnet18, resnet50, dinov2]

models:
  ctmil:
    set: &narrow {dim: 128, hidden: 512, learning_rate: 2.0e-4, max_epochs: 12}
  amil:
  transmil:
    backbones: resnet50
    set: {dim: 128, max_epochs: 12}
  no-auxiliary-loss:
    model: ctmil
    backbones: resnet50
    set: {<<: *narrow, auxiliary_weight: 0.0}
  two-layers:
    model: ctmil
    backbones: resnet50
    set: {<<: *narrow, layers: 2}
  patch: {backbones: resnet50}
  avgpool: {backbones: resnet50}
  prop: {backbones: resnet50}

ensembles:
  ensemble_ctmil: ctmil

ablations:
  no ensemble: [ensemble_ctmil, resnet50_ctmil]
  no auxiliary loss: [resnet50_ctmil, resnet50_no-auxiliary-loss]
  2 layers: [resnet50_ctmil, resnet50_two-layers]
  TransMIL: [resnet50_ctmil, resnet50_transmil]
