# The point prediction, plus and minus a multiple of its standard deviation.
name: SplitConformal
normalize: true  # false gives every row the same width
