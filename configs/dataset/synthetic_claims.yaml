# Amounts with exact zeros and exposure, for method=tweedie.
name: synthetic_claims
design: Claims
n_fit: 2000
n_test: 1000
