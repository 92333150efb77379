# A starting point for a team's own policy: production needs 100 patients scored with `histoflow evaluate`.
staging:
  lower_bounds: {auroc: 0.5, c_index: 0.5, r2: 0}
production:
  held_out: {counts: [evaluation], least_patients: 100}
  lower_bounds: {auroc: 0.8, c_index: 0.6, r2: 0.3}
  most_p_by_chance: 0.005
  non_inferiority: {margin: 0.02, least_patients: 100}
  calibration: {most_ece: 0.1}
  worst_subgroup: {floors: {auroc: 0.7, c_index: 0.55, r2: 0.1}, least_patients: 20}
