# A perceptron on top of a linear model.
name: MLP
width: 64
depth: 3
waves: 8  # periodic features for each numeric column
frequency: null  # of the waves; by default a short trial chooses between smooth and sharp
dropout: null  # likewise, between none and some
