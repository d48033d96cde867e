# Gross outliers, even at extreme features: they have no influence at all.
name: tukey
loss: TukeyBiweightLoss
region: {name: SplitConformal}
c: 4.685  # in robust standard deviations of the residuals
