# The aliases that `histoflow promote` can move, and the gates in front of each. docs/promotion.md explains the keys.
staging:
  example_tolerance: 1.0e-4
production:
  example_tolerance: 1.0e-4
  held_out: {counts: [test split, cross-validation, evaluation], least_events: 5}
  lower_bounds: {auroc: 0.5, c_index: 0.5, r2: 0}
  most_p_by_chance: 0.025
  non_inferiority: {margin: 0.05, confidence: 0.5, least_patients: 30, least_share: 0.75}
  calibration: {most_ece: 0.25, unless_informative: true, most_intercept: 1, least_slope: 0.5}
  operating_point: {least: 0.5, tolerance: 0.05, least_traded: 0.1}
  external: {least_events: 20, least_patients: 20}
  worst_subgroup: {floors: {auroc: 0.5, c_index: 0.5, r2: 0}, least_patients: 20}
