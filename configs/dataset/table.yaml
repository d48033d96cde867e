# Your own CSV, TSV or Parquet file: give dataset.path and dataset.target.
name: table
path: null
target: null
id: null
features: null  # by default every column with no other role
drop: null
weight: null
group: null
time: null
split: null
exposure: null
event: null
lower: null
upper: null
propensity: null
x_error: null
y_error: null
missing: null  # numbers that stand for a missing value, such as [-200]; [] says that there are none
