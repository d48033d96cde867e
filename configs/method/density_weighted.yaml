# Rare targets matter most: rows are weighted by the inverse of the target's density.
name: density_weighted
loss: DensityWeightedLoss
region: {name: SplitConformal}
kernel_width: 0.5  # in standard deviations of the target
reweight_factor: 1.0  # from 0, for equal weights, to 1
base_loss: mse  # or mae, huber
