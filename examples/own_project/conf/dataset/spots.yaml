_target_: spots.Spots
n_train: 2400
