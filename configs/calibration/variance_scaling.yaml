# Correct the law's spread on half of the calibration rows, and calibrate on the rest.
name: auto
law: VarianceScaling
