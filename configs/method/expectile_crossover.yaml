# Like expectile, with a penalty on crossing during training too.
name: expectile_crossover
loss: ExpectileCrossoverLoss
region: {name: CQR}
expectiles: null  # by default 0.25, 0.5, 0.75 and the levels of the coverage's interval
crossover_penalty: 10.0
