# One quantile of a censored target, with no law assumed.
name: censored_quantile
loss: CensoredQuantileLoss
region: {name: SplitConformal}
quantile: 0.5
