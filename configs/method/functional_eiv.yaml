# Noisy inputs: noisier rows get less weight and wider intervals. Needs dataset.x_error.
name: functional_eiv
loss: FunctionalEIVLoss
region: {name: EllipsoidConformal}
mode: analytical  # or mc, hybrid: these average the network over perturbed inputs
n_samples: 20
