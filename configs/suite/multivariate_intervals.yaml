# Every method for several targets, on designs whose smallest possible region is known.
name: multivariate_intervals
seeds: [0, 1, 2]
datasets: [synthetic_mv_gaussian, synthetic_mv_nongaussian, synthetic_mv_bimodal, synthetic_mv_varying]
methods: [sls, sls_low_rank, mdn, flow, multivariate_gaussian, gaussian]
