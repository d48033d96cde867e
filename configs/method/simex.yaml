# Noisy inputs: adds more noise, and extrapolates back to none. Needs dataset.x_error.
name: simex
loss: SIMEXLoss
region: {name: SplitConformal}
lambdas: [1.0, 2.0]  # the added variances, as multiples of each row's own
extrapolation_order: 2
