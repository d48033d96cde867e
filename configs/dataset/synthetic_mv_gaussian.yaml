# Three targets with correlated Gaussian noise.
name: synthetic_mv_gaussian
design: CorrelatedGaussian
n_fit: 1400
n_test: 600
