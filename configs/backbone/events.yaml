# For a simulator of experiments with many independent events: a set encoder.
_target_: torchregress.inference.SetEncoder
features: 1  # numbers in each event
size: 8
width: 24
