# Counts with too many zeros and exposure, for a method such as zero_inflated_poisson.
name: synthetic_excess_zeros
design: ExcessZeros
n_fit: 2000
n_test: 1000
