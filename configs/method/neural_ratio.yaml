# Parameters from simulations: a classifier of true pairs, and its posterior's level set.
name: neural_ratio
loss: NeuralRatioLoss
region: {name: CTI, per_row: true}
criterion: multiclass  # or bce
n_negatives: 8
context_dim: 16
hidden_dims: [64, 64]
