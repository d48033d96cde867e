# Hard rows matter most: large errors get more weight.
name: focal_r
loss: FocalRLoss
region: {name: SplitConformal}
beta: 0.2
gamma: 1.0
base_loss: mse  # or mae, huber
