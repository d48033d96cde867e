# A mean and a variance for each target: noise that changes with the features.
name: gaussian
loss: GaussianNLLLoss
region: {name: EllipsoidConformal}
