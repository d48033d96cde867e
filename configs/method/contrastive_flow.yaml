# Parameters from simulations: a flow that ranks the true ones above others, and its posterior's level set.
name: contrastive_flow
loss: ContrastiveFlowLoss
region: {name: CTI, per_row: true}
temperature: 1.0
n_negatives: 4
flow_type: coupling  # or nsf, maf, realnvp
n_transforms: 2
context_dim: 16
hidden_features: 64
