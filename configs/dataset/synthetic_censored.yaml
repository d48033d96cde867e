# Right-censored times, for a method such as weibull_aft.
name: synthetic_censored
design: CensoredTimes
n_fit: 2000
n_test: 1000
