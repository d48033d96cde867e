# Squared error: the mean, with an interval of one width for all rows.
name: mse
loss: MSELoss
region: {name: SplitConformal}
