# A perceptron on top of a linear model.
name: MLP
width: null  # by default 64 to 192, by the number of rows
depth: 3
waves: 8  # periodic features for each numeric column
bins: null  # pieces in the piecewise-linear features of each numeric column, by default 32
frequency: null  # of the waves; by default a short trial chooses between smooth and sharp
dropout: null  # likewise, between none and some
stack: true  # whether boosted trees, a kernel and other learners may correct the network
