# Targets are non-negative shares of a total, for methods that predict a point.
name: simplex
total: 1.0
spectral_norm: null  # or a cap on how far each layer can stretch its input
