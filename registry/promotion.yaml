# The aliases that `histoflow promote` can move, and what a version must pass to get each.
# example_tolerance: loaded afresh, the version must give its stored example's probabilities to within this.
staging:
  example_tolerance: 1.0e-4
production:
  example_tolerance: 1.0e-4
