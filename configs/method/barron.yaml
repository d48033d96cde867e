# Outliers: a family of losses from squared error (alpha 2) to one that ignores them (alpha below 0).
name: barron
loss: BarronLoss
region: {name: SplitConformal}
alpha: 1.0
scale: 1.0  # in robust standard deviations of the residuals
