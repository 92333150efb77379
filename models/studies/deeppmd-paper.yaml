# The DeepPMD paper's design: site of origin, and primary or metastatic, beside TOAD on the same patients.
#   histoflow study deeppmd-paper --table T.csv --slides SLIDES --development internal [--outlines OUTLINES]
# With --features in place of --slides it runs on existing bags, and needs no access to H-optimus-1.
description: Tumour origin, and primary or metastatic, by DeepPMD and by TOAD.
target: [origin, nature]
covariates: [age, sex]
merge_rare: 2
extraction: {tile_px: 224, mpp: 0.5}
backbones: [h-optimus-1]

models:
  deeppmd:
  toad: {covariates: sex}

# Each of the two columns is used if the table has it.
by: specimen
differentials: differentials
tsne: true
