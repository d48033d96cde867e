# Three targets: one heavy-tailed, one skewed, one with two modes.
name: synthetic_mv_nongaussian
design: NonGaussian
n_fit: 1400
n_test: 600
