# Rows that were recorded with known chances, for method=propensity_weighted.
name: synthetic_selected
design: SelectedRows
n_fit: 2000
n_test: 1000
