# Like functional_eiv, for errors in x and y that are correlated.
name: structural_eiv
loss: StructuralEIVLoss
region: {name: EllipsoidConformal}
correlation: null  # needs dataset.y_error
