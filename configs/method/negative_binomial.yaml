# Overdispersed counts. Takes dataset.exposure.
name: negative_binomial
loss: NegativeBinomialNLLLoss
region: {name: JointBox}
