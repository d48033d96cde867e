# Positive amounts with a very long tail. Takes dataset.exposure.
name: inverse_gaussian
loss: InverseGaussianLoss
region: {name: JointBox}
