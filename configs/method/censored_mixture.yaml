# Censored times of any shape: a mixture. Takes dataset.event, or dataset.lower and dataset.upper.
name: censored_mixture
loss: CensoredMixtureLoss
region: {name: JointBox}
components: 3
family: weibull  # or lognormal; gaussian for targets of any sign
