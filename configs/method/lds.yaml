# Rare targets matter most: weights from a smoothed histogram of the target.
name: lds
loss: LDSLoss
region: {name: SplitConformal}
kernel: gaussian  # or triang, laplace
kernel_width: 2.0  # in hundredths of the target's range
reweight_factor: 1.0  # from 0, for equal weights, to 1
base_loss: mse  # or mae, huber
