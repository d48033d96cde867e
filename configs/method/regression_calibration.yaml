# Noisy inputs: undoes the flattening of slopes, and predicts noisy rows well. Needs dataset.x_error.
name: regression_calibration
loss: RegressionCalibrationLoss
region: {name: EllipsoidConformal}
