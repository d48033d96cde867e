# Noisy inputs: the relation to their true values (York's fit for a line). Needs dataset.x_error.
name: orthogonal_distance_regression
loss: OrthogonalDistanceRegressionLoss
region: {name: EllipsoidConformal}
max_iterations: 5
