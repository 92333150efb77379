# A starting point for a team's own policy: production needs 100 patients scored with `histoflow evaluate`.
staging:
  lower_bounds: {auroc: 0.5, c_index: 0.5, r2: 0}
production:
  held_out: {counts: [evaluation], least_patients: 100, least_events: 30}
  lower_bounds: {auroc: 0.8, c_index: 0.6, r2: 0.3}
  most_p_by_chance: 0.005
  non_inferiority: {margin: 0.02, least_patients: 100}
  calibration: {most_ece: 0.1, most_intercept: 0.2, least_slope: 0.8}
  operating_point: {least: 0.7, tolerance: 0, least_traded: 0.3}
  external: {least_events: 20, least_patients: 20}
  worst_subgroup: {floors: {auroc: 0.7, c_index: 0.55, r2: 0.1}, least_patients: 20}
