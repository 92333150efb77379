# An ablation: each branch keeps a weight of 1/3.
like: g-til-cnn
network:
  fusion: equal
