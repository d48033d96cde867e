torchregress train --config-dir conf method=sls backbone=cnn dataset=spots output_dir=runs/sls
torchregress train --config-dir conf -m method=multivariate_gaussian,laplace backbone=cnn dataset=spots output_dir=runs
torchregress compare runs
