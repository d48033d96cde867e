_target_: spots.CNN
width: 64
