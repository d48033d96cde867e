# Rows that were selected with known chances. Needs dataset.propensity.
name: propensity_weighted
loss: PropensityWeightedLoss
region: {name: SplitConformal}
clip_min: 0.01
clip_max: 0.99
base_loss: mse  # or mae, huber
