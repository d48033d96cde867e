name: laplace
loss: {_target_: spots.LaplaceLoss, min_scale: 0.01}
