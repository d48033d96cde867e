# Two targets on an arc whose shape and scale vary with the features.
name: synthetic_mv_varying
design: TurningArc
n_fit: 4000
n_test: 600
