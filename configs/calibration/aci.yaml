# Adaptive conformal inference: with a time, updates steer the level by a fixed step.
name: ACI
gamma: 0.005
