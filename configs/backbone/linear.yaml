# A linear model, unpenalised, with coefficients in your units.
name: Linear
