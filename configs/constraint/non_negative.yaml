# Targets are at least 0.
name: non_negative
low: 0.0
spectral_norm: null  # or a cap on how far each layer can stretch its input
