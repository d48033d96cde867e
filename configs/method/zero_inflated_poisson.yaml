# Counts with too many zeros. Takes dataset.exposure.
name: zero_inflated_poisson
loss: ZeroInflatedPoissonNLLLoss
region: {name: JointBox}
