# Censored times, Weibull. Takes dataset.event, or dataset.lower and dataset.upper.
name: weibull_aft
loss: WeibullAFTLoss
region: {name: JointBox}
