# A narrow box that holds all targets at once. For one target, the shortest interval.
name: JointBox
