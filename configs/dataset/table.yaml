# Your own text file, workbook or Parquet: give dataset.path and dataset.target.
name: table
path: null
separator: null  # one character, or tab or space; these four are found from the file by default
header: null  # the line with the column names; for a file without them, a list of names or false
sheet: null  # by default the first that has the target
encoding: null  # by default UTF-8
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
entry: null
propensity: null
x_error: null
y_error: null
missing: null  # numbers that stand for a missing value, such as [-200]; [] says that there are none
