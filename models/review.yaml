# The columns of a review sheet, with the values suggested to reviewers. Any others may be used.
tumour_cell_proportion: [low, medium, high]
differentiation: [well, moderate, poor]
growth_pattern: [lepidic, acinar, papillary, micropapillary, solid]
stromal_ratio: [low, medium, high]
mucin: [absent, intracytoplasmic, extracellular]
non_neoplastic_cells: [absent, lymphocytes, macrophages, other]
