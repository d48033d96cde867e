# Correct one target's quantile levels on half of the calibration rows, and calibrate on the rest.
name: auto
law: PITRecalibration
