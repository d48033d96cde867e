# The posterior methods, amortised and in rounds, against exact posteriors.
name: sbi_benchmark
kind: SimulatorSuite
tasks: [two_moons, gaussian_mixture, gaussian_linear, slcp, sir, lotka_volterra]
methods: [auto, npe, nle, nre, contrastive]
sequential: [false, true]
simulations: [1000]
seeds: [0, 1, 2]  # each has its own observation
draws: 2000
