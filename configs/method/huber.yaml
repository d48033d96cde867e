# A few outliers in the target: squared error near the fit, and absolute error beyond.
name: huber
loss: WeightedHuberLoss
region: {name: SplitConformal}
delta: 1.0  # in robust standard deviations of the residuals
