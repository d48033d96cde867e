# The methods for each data pathology beside a plain baseline, on designs whose truth is known.
name: pathologies
kind: PathologySuite
seeds: [0, 1, 2]
datasets: null  # some of those below, by default all
methods:  # the first of each list is its baseline
  synthetic_changing_noise: [mse, gaussian, beta_nll, quantile]
  synthetic_skewed_noise: [gaussian, quantile, quantile_crossover, expectile, mdn]
  synthetic_outliers: [mse, mae, huber, cauchy, tukey, barron, adaptive_robust, student_t]
  synthetic_counts: [gaussian, poisson, negative_binomial]
  synthetic_excess_zeros: [gaussian, poisson, zero_inflated_poisson]
  synthetic_claims: [gaussian, tweedie]
  synthetic_positive_amounts: [gaussian, gamma, inverse_gaussian]
  synthetic_censored: [gaussian, censored_gaussian, aft, weibull_aft, censored_quantile]
  synthetic_rare_targets: [mse, density_weighted, lds, focal_r]
  synthetic_selected: [mse, propensity_weighted]
  synthetic_noisy_inputs:
    [mse, functional_eiv, structural_eiv, orthogonal_distance_regression, regression_calibration, simex]
