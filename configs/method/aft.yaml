# Censored times, log-normal. Takes dataset.event, or dataset.lower and dataset.upper.
name: aft
loss: AFTLoss
region: {name: JointBox}
