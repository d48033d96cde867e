# The equal-tailed interval of a law or of fitted quantiles, moved in or out.
name: CQR
