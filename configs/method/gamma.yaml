# Positive amounts whose spread grows with their mean. Takes dataset.exposure.
name: gamma
loss: GammaLoss
region: {name: JointBox}
