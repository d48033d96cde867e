# Counts whose variance equals their mean. Takes dataset.exposure.
name: poisson
loss: PoissonDevianceLoss
region: {name: JointBox}
