# Super-level-set regression: the smallest union of ellipsoids, for several targets or several modes.
name: sls
loss: AnchoredMixtureLoss
region: {name: SLSConformal}
bend: true
point_masses: true
K: null  # components for each member, by default chosen on validation rows
mode: full  # or low_rank
rank: null
