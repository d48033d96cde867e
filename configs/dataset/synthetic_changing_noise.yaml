# One target whose noise grows along a feature.
name: synthetic_changing_noise
design: ChangingNoise
n_fit: 2000
n_test: 1000
