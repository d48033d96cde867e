# A fifth of the targets are far too large.
name: synthetic_outliers
design: Outliers
n_fit: 2000
n_test: 1000
