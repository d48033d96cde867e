# A spline flow, with a highest-density region: smooth curved shapes, one target or several.
name: flow
loss: NormalizingFlowLoss
region: {name: CTI, per_row: true}
flow_type: nsf  # or maf, realnvp
n_transforms: 3
context_dim: 16
hidden_features: 64
