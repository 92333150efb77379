# The aliases that `histoflow promote` can move, and the gates in front of each. docs/promotion.md explains the keys.
staging:
  example_tolerance: 1.0e-4
production:
  example_tolerance: 1.0e-4
  held_out: {counts: [test split, cross-validation, evaluation]}
  lower_bounds: {auroc: 0.5, c_index: 0.5, r2: 0}
  most_p_by_chance: 0.025
  non_inferiority: {margin: 0.05, least_patients: 30}
  calibration: {most_ece: 0.25, unless_informative: true}
  worst_subgroup: {floors: {auroc: 0.5, c_index: 0.5, r2: 0}, least_patients: 20}
