# No calibration, and no rows held out for it: the model's own intervals, without a guarantee.
name: none
