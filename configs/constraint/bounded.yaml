# Targets lie between constraint.low and constraint.high, in your units.
name: bounded
low: 0.0  # a number, null for no bound, or a list with one for each target
high: 1.0
spectral_norm: null  # or a cap on how far each layer can stretch its input
