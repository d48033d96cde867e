# A mixture of Gaussians, with a highest-density region: any shape, one target or several.
name: mdn
loss: AnchoredMixtureLoss
region: {name: CTI, per_row: true}
bend: true
point_masses: true
K: null  # by default chosen on validation rows
mode: full  # or low_rank, diagonal
rank: null
