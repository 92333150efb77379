# The G-AI-TIL paper's design, from tiles to nomogram. Gastric-CNN needs a GPU at the paper's size.
#   histoflow study g-ai-til-paper --table T.csv --slides SLIDES --tiles TILES        TILES/lesion and TILES/til
#   histoflow study g-ai-til-paper --table T.csv --slides SLIDES --outlines OUTLINES  lesions, with `til` inside them
kind: til
description: The design of the G-AI-TIL study of lymphocytes in gastric biopsies, on these slides.
mpp: 0.24
test_share: 0.3
lesion:
  model: gastric-cnn
til:
  model: g-til-cnn
  ablations:
    equal fusion: g-til-cnn-equal
    RGB input: g-til-cnn-rgb
# Each column below is used if it is there: these two in TILES/til/groups.csv, and the rest in the table.
tile_by: lesion
reader: reader
by: lesion
manual: til_density
only: {lesion: EGC}
covariates: [age, sex, invasion_depth, ulcer]
against: til_grade
cut: median
endpoints:
  dfs: {time: dfs_months, event: dfs_event}
  os: {time: os_months, event: os_event}
