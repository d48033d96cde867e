# A skewed target whose large values are rare.
name: synthetic_rare_targets
design: RareTargets
n_fit: 2000
n_test: 1000
