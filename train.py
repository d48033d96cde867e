"""Train a model or run a suite, as in `python train.py method=sls dataset=synthetic_mv_bimodal`.

Hydra's tab completion serves only a script that mentions @hydra.main, which is in torchregress.cli.train.
"""

import sys

from torchregress.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
