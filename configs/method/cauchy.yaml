# Many outliers: their influence fades as they grow.
name: cauchy
loss: CauchyLoss
region: {name: SplitConformal}
c: 1.0  # in robust standard deviations of the residuals
