# Five ways to recover parameters from pseudo-experiments, on one budget.
name: contrastive_compare
kind: ContrastiveSuite
seeds: [0]
methods: [GaussianSummary, NormalizingFlow, ContrastiveFlow, NeuralRatio, NormalizingFlowPosterior]
n_train: 512
n_test: 1000
events: 128
leaky: false  # true lets one summary use the true nuisance, which real data cannot
grid: [31, 21]
n_posterior_samples: 1000
members: 2
hidden: 64
context_dim: 16
flow_type: coupling
n_transforms: 2
n_negatives: 4
temperature: 0.7
