# An ablation: no colour deconvolution.
like: g-til-cnn
network:
  stains: rgb
