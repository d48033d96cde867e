"""The `torchregress` command."""

import sys

from torchregress.errors import InputError


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one message and a non-zero status."""
    command, *rest = sys.argv[1:] if arguments is None else arguments
    try:
        if command == "train":
            from torchregress.harness.entry import train

            train(rest)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
