# One target with skewed noise that grows along a feature.
name: synthetic_skewed_noise
design: SkewedNoise
n_fit: 2000
n_test: 1000
