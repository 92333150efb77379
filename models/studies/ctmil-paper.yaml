# The CTMIL paper's study. It needs a GPU, and access to UNI and Virchow2.
#   histoflow study ctmil-paper --table T.csv --slides SLIDES --tiles TILES --target lnm --development TCGA
description: The design of the CTMIL study of lymph-node metastasis in lung adenocarcinoma, on these cohorts.
extraction: {tile_px: 512, mpp: 0.5, tissue: brightness, stain: macenko}
detector:
  models: [resnet50-finetuned, inception_v3-finetuned, inception_resnet_v2-finetuned, uni, virchow2]
  stain: macenko
  set: {augmented_copies: 7}
backbones: [resnet50, inception_resnet_v2, uni]
min_tiles: 100

models:
  ctmil:
    set: &paper {attention_dropout: 0.1, max_tiles: null, standardise: false, mixed_precision: false}
  amil:
    set: {dropout: 0.0, standardise: false}
  transmil:
    set: {standardise: false}
  no-auxiliary-loss:
    model: ctmil
    set: {<<: *paper, auxiliary_weight: 0.0}
  two-layers:
    model: ctmil
    set: {<<: *paper, layers: 2}
  patch: {backbones: inception_resnet_v2-finetuned}
  avgpool: {backbones: inception_resnet_v2-finetuned}
  prop: {backbones: inception_resnet_v2-finetuned}

ensembles:
  ensemble_ctmil: ctmil
  ensemble_no-auxiliary-loss: no-auxiliary-loss
  ensemble_two-layers: two-layers
  ensemble_transmil: transmil

ablations:
  no ensemble: [ensemble_ctmil, uni_ctmil]
  no auxiliary loss: [ensemble_ctmil, ensemble_no-auxiliary-loss]
  2 layers: [ensemble_ctmil, ensemble_two-layers]
  TransMIL: [ensemble_ctmil, ensemble_transmil]
