# Overdispersed counts with exposure, for a method such as negative_binomial.
name: synthetic_counts
design: Counts
n_fit: 2000
n_test: 1000
