# The ellipsoid of a law's mean and covariance.
name: EllipsoidConformal
