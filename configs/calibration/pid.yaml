# Conformal PID control: with a time, updates steer the threshold itself.
name: ConformalPID
rate: 0.1
window: 100
gain: null  # by default the range of the calibration scores
saturation: 1.0
