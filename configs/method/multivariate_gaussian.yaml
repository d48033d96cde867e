# One Gaussian with a full covariance, with an ellipsoid as its region.
name: multivariate_gaussian
loss: AnchoredMixtureLoss
region: {name: EllipsoidConformal}
mode: full  # or low_rank
rank: null
