"""Train a model or run a suite, as in `python train.py method=sls dataset=synthetic_mv_bimodal`."""

import sys

from torchregress.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
