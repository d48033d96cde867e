# An unknown share of outliers: the loss learns how robust to be.
name: adaptive_robust
loss: AdaptiveRobustLoss
region: {name: SplitConformal}
