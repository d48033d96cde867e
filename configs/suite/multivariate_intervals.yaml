# Every method for several targets, on designs whose smallest possible region is known.
name: multivariate_intervals
kind: MultivariateSuite
seeds: [0, 1, 2]
datasets: [synthetic_mv_gaussian, synthetic_mv_nongaussian, synthetic_mv_bimodal, synthetic_mv_varying]
methods: [sls, sls_low_rank, mdn, flow, multivariate_gaussian, gaussian]
variants:  # further names for the lists above, each with the options that it stands for
  sls_low_rank: {method: sls, method.mode: low_rank}
sigma_boxes: [multivariate_gaussian, gaussian]  # also shown by their own mean and standard deviation, uncalibrated
