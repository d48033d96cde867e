# Positive amounts with a heavy tail, such as claim sizes. Takes dataset.exposure.
name: burr
loss: BurrLoss
region: {name: JointBox}
