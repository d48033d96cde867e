# Features with known errors, for a method such as regression_calibration.
name: synthetic_noisy_inputs
design: NoisyInputs
n_fit: 2000
n_test: 1000
