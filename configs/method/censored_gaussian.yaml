# Censored measurements (Tobit). Takes dataset.event, or dataset.lower and dataset.upper.
name: censored_gaussian
loss: CensoredGaussianNLLLoss
region: {name: JointBox}
