# Like gaussian, but the mean does not neglect noisy rows.
name: beta_nll
loss: BetaNLLLoss
region: {name: EllipsoidConformal}
beta: 0.5  # 0 is the plain likelihood, and 1 gives the mean the gradient of squared error
