# Heavy tails: Student's t, whose scale and tails can change with the features.
name: student_t
loss: StudentTLoss
region: {name: CTI, per_row: true}
df: null  # by default learned
