# Positive amounts with exposure, for a method such as gamma.
name: synthetic_positive_amounts
design: PositiveAmounts
n_fit: 2000
n_test: 1000
