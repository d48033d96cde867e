# Absolute error: the median, with an interval of one width for all rows.
name: mae
loss: MAELoss
region: {name: SplitConformal}
