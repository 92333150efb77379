# CLAM with an attention branch for each class.
like: clam-sb
network:
  multi_branch: true
