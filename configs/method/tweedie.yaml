# Amounts with exact zeros, such as insurance claims. Takes dataset.exposure.
name: tweedie
loss: TweedieLoss
region: {name: JointBox}
p: 1.5  # the variance is the mean to this power, between 1 and 2
