# A spline flow, with a highest-density region: smooth curved shapes, one target or several.
name: flow
loss: NormalizingFlowLoss
region: {name: CTI, per_row: true}
point_masses: true
flow_type: coupling  # or nsf, maf, realnvp
n_transforms: null  # by default chosen from the number of targets
context_dim: 16
hidden_features: 64
