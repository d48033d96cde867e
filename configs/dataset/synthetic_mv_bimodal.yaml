# Three targets with two separate modes.
name: synthetic_mv_bimodal
design: TwoModes
n_fit: 1400
n_test: 600
