# Quantiles that never cross, with no assumption about the shape of the noise.
name: quantile
loss: MultiQuantileLoss
region: {name: CQR}
quantiles: null  # by default the median, the quartiles and the ends of the coverage's interval
