# Expectiles that never cross: the mean, and smooth asymmetric bounds around it.
name: expectile
loss: MultiExpectileLoss
region: {name: CQR}
expectiles: null  # by default 0.25, 0.5, 0.75 and the levels of the coverage's interval
