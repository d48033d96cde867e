# A perceptron on top of a linear model.
name: MLP
width: 64
depth: 3
waves: 0
frequency: 0.3
