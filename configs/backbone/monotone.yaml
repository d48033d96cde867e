# A network whose predictions rise with backbone.increasing and fall with backbone.decreasing.
name: Monotone
increasing: null  # names of numeric features
decreasing: null
width: 64
depth: 2
