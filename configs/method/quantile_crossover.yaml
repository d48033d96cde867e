# Like quantile, with a penalty on crossing during training too.
name: quantile_crossover
loss: QuantileCrossoverLoss
region: {name: CQR}
quantiles: null  # by default the median, the quartiles and the ends of the coverage's interval
crossover_penalty: 10.0
