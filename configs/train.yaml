defaults:
  - _self_
  - dataset: synthetic_mv_bimodal
  - method: mdn
  - backbone: mlp
  - constraint: none
  - calibration: auto
  - trainer: default
  - suite: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: plugins

# --8<-- [start:settings]
seed: 0
coverage: 0.9
effort: default  # or fast, best: trades time for accuracy
point: mean  # or median, mode
output_dir: null  # by default a new folder under outputs/
resume: null  # the folder of an interrupted run
objective: null  # the key of metrics.json that a sweeper optimises: log_volume, or nll with censoring

method:
  members: null  # by default 4, or 8 with effort=best, or 1 with a backbone of your own
  bend: false  # whether a heavily skewed target may be modelled on a log-like scale
  point_masses: false  # whether a value that many rows share gets a probability of its own

calibration:
  strategy: null  # split, or cross for CV+; by default cross where a split would be too small to be steady
  mondrian: false  # one threshold for each value of dataset.group
  by: null  # weight or exposure: the coverage is then a proportion of that, and not of the rows

trainer:
  accelerator: cpu
  devices: 1
  precision: 32-true
  threads: null  # by default 1 on a small table, and otherwise as many as torch has
  max_epochs: null  # by default chosen from the number of rows
  batch_size: null  # likewise
  learning_rate: null  # by default 0.01, or 0.003 with a backbone of your own
  weight_decay: null  # summed over the run's steps: by default 0.8, or 0 with a backbone of your own
  optimizer: null  # by default SOAP, or AdamW with a backbone of your own; or {_target_: a class, and its arguments}
  scheduler: one_cycle  # or null, or {_target_: a class, and its arguments}
  validation_fraction: null  # of each fold: by default from 0.2 on a small table to 0.1
  folds: null  # by default one for each member: they validate on different rows, so that all rows train
  test_fraction: 0.2
  cv: null  # a number of folds: the run is first cross-validated, for figures with standard errors
  progress: true
  logger: csv  # or null, or {_target_: a Lightning logger, and its arguments}
  checkpoint_seconds: 2
  rows_in_memory: null  # a longer Parquet file is read in batches; by default 25 million cells' worth
# --8<-- [end:settings]

hydra:
  callbacks:
    sweep_folder: {_target_: torchregress.cli.train.SweepFolder}
    requeue: {_target_: torchregress.cli.train.Requeue}
  output_subdir: null
  run:
    dir: .  # a run makes its own folder, once its settings are known to be good
  sweep:
    dir: multirun
    subdir: .  # a job's folder is named by its settings, so that a second sweep finds it
