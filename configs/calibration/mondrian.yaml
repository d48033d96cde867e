# The method's region, with coverage in each group of dataset.group.
name: auto
mondrian: true
