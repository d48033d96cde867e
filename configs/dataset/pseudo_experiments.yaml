# A signal strength and a nuisance shift, from eight summaries of a simulated experiment.
name: pseudo_experiments
design: PseudoExperiments
n_fit: 1400
n_test: 600
events: 128
leaky: false  # true lets one summary use the true nuisance, which real data cannot
