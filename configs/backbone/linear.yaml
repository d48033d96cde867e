# A linear model, with coefficients and standard errors in your units.
name: Linear
base: null  # each factor's base level: first (the default), commonest, or by column, as in {area: C, band: commonest}
penalty: 0  # a ridge penalty, or cv to choose one by cross-validation
