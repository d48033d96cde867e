# A posterior from your own simulator, or from a file of its simulations.
name: simulator
prior: null  # {_target_: a distribution, and its arguments}, or one of those for each parameter's name
simulator: null  # {_target_: a function or class from parameters (k, d) to simulations (k, ...), and its arguments}
path: null  # in its place, an .npz file with theta and x
observed: null  # a file of observations: .npy, .npz with x, or a table with a row for each
inference: auto  # or npe, nle, nre, contrastive
sequential: null  # by default true for a simulator and one observation
simulations: 1000  # the budget
n_test: 200  # further simulations for the report's checks, or rows of the file that are held out
n_jobs: 1  # processes that simulate; -1 for one on each core
batch_size: null  # parameters in each call of the simulator; by default a 32nd of the round
names: null  # of the parameters, if the prior has none
labels: null  # for the plots, with mathematics between dollar signs
