"""The `torchregress` command. Each command imports what it needs, so that the help needs no torch."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any

from torchregress._utils.errors import InputError, unknown

COMMANDS = {
    "train": "Fit, calibrate and test a model: dataset=table dataset.path=FILE dataset.target=COLUMN",
    "predict": "Write a file's calibrated predictions: model=MODEL input=FILE output=FILE",
    "calibrate": "Recalibrate a model on new rows, without training: model=MODEL input=FILE output=MODEL",
    "update": "Give a forecasting model its new outcomes: model=MODEL input=FILE output=MODEL",
    "compare": "Summarise runs in one table and a plot: FOLDER... [output=FILE]",
}
_COMPLETION = ("-sc", "--shell-completion")
GROUPS = {"method": "Methods", "dataset": "Data sets", "suite": "Suites"}


_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]*?))\s*(?:,|$)""")


def _items(text: str) -> list[str]:
    """One name, or a list of them in brackets, where a name with a comma is quoted.

    Examples:
        >>> _items("price, net"), _items("['price, net', mass [kg]]")
        (['price, net'], ['price, net', 'mass [kg]'])
    """
    if text.startswith("[") and text.endswith("]"):
        return [name for groups in _ITEM.findall(text[1:-1]) if (name := "".join(groups))]
    return [re.sub(r"""^(['"])(.*)\1$""", r"\2", text)]


def _numbers(text: str) -> list[float]:
    return [float(item) for item in _items(f"[{text.strip('[]')}]")]


def _flag(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


Option = tuple[Callable[[str], Any], str, str]
"""An option's parser, an example of its value, and its meaning."""

_REQUIRED = ("model", "input", "output")
_COLUMNS: dict[str, Option] = {
    "target": (_items, "[price]", "the targets' columns, if not named as in training"),
    "exposure": (str, "years", "the column of exposures, likewise; to predict, one number will do"),
    "group": (str, "site", "the column of groups, likewise"),
}
_READING: dict[str, Option] = {
    "separator": (str, "';'", "what stands between the input's cells, if it is not found"),
    "header": (str, "false", "whether the input has a row of column names"),
    "sheet": (str, "Sheet2", "the sheet of a workbook"),
    "encoding": (str, "cp1252", "the encoding of a text file, if not UTF-8"),
}
_OWN: dict[str, Option] = {
    "backbone": (str, "project.CNN", "the class of a backbone of your own, which gets its saved arguments"),
    "loss": (str, "project.Loss", "likewise, for a loss"),
    "calibrator": (str, "project.Calibrator", "likewise, for a calibrator"),
}
_DEVICE: Option = (str, "cuda", "where the model computes, by default the CPU")
OPTIONS: dict[str, dict[str, Option]] = {
    "predict": {
        "model": (str, "DIR/model.pt", "a trained model"),
        "input": (str, "new.csv", "a table, or .npy or .npz; with the targets, the coverage is reported"),
        "output": (str, "predictions.csv", ".csv, .tsv or .parquet"),
        "point": (str, "median", "mean, median or mode; by default as in training"),
        "quantiles": (_numbers, "[0.1,0.9]", "add these, uncalibrated"),
        "tail_means": (_numbers, "[0.995]", "add the mean beyond these quantiles, uncalibrated"),
        "survival": (_numbers, "[365,730]", "add P(Y > t) at these times, uncalibrated"),
        "grid": (_numbers, "[0,1,101]", "add the density at so many points, from the first to the last"),
        "stacked": (str, "stacked.csv", "write the mean of the rows' densities on that grid"),
        "log_volume": (_flag, "true", "add the log of the region's volume"),
        "region": (_flag, "true", "add the centre and bounds of each piece of the region"),
        "pieces": (int, "4", "the most pieces to write; the last then encloses the rest"),
        "entry": (str, "age", "a column or a number that the target is known to exceed; adds what remains"),
        "id": (_items, "[id]", "the columns to copy, if not those of training"),
        **_COLUMNS,
        **_READING,
        **_OWN,
        "draws": (int, "1000", "for a posterior: write this many draws of each, in place of summaries"),
        "prior": (str, "project.make_prior", "for a posterior: what makes a prior of your own class"),
        "device": _DEVICE,
    },
    "compare": {
        "output": (str, "table.tex", "a page with a plot (.html), or the table as .csv, .md or .tex"),
        "columns": (_items, "[rmse,nll]", "the figures of metrics.json to show"),
        "baseline": (
            str,
            "gaussian",
            "a method, or SETTING=VALUE: add the differences from it, paired by seed",
        ),
    },
    "calibrate": {
        "model": (str, "DIR/model.pt", "a trained model"),
        "input": (
            str,
            "recent.csv",
            "rows that training never saw: a table, or .npz with x and y",
        ),
        "output": (str, "recalibrated.pt", "the new model"),
        "coverage": (float, "0.95", "by default the model's"),
        "unlabelled": (str, "new.csv", "features like those to be predicted, to weigh for covariate shift"),
        **_COLUMNS,
        **_READING,
        **_OWN,
        "device": _DEVICE,
    },
    "update": {
        "model": (str, "DIR/model.pt", "a model that was trained with dataset.time"),
        "input": (str, "outcomes.csv", "later rows with their targets; those already seen are skipped"),
        "output": (str, "DIR/model.pt", "the new model, which may replace the old"),
        "delay": (int, "6", "how many updates came between these rows' predictions and their outcomes"),
        **{name: _COLUMNS[name] for name in ("target", "exposure")},
        **_READING,
        **_OWN,
        "device": _DEVICE,
    },
}


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one message and a non-zero status."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in _COMPLETION:
            return _complete([command, *rest])
        if command not in (*COMMANDS, "--help", "-h"):
            raise unknown("command", command, COMMANDS)
        if {"--help", "-h"} & {command, *rest}:
            print(usage(command))
        else:
            _run(command, rest)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run(command: str, arguments: list[str]) -> None:
    if command == "train":
        from torchregress.cli.train import train

        train(arguments)
    elif command == "compare":
        from torchregress.cli.compare import compare

        # A sweep's folders have equals signs in their names too.
        named = [item for item in arguments if re.match(r"\w+=", item) and not os.path.isdir(item)]
        compare([item for item in arguments if item not in named], **_parse(command, named))
    else:
        options = _parse(command, arguments)
        from torchregress.cli.calibrate import calibrate_file
        from torchregress.cli.inputs import holds_posterior
        from torchregress.cli.predict import predict_file
        from torchregress.cli.update import update_file
        from torchregress.tables import Layout

        runs: dict[str, Any] = {"predict": predict_file, "calibrate": calibrate_file, "update": update_file}
        paths = [options.pop(name) for name in _REQUIRED]
        own = {role: _imported(options.pop(role)) for role in (*_OWN, "prior") if role in options}
        layout = Layout(**{name: options.pop(name, None) for name in _READING})
        if command == "predict" and holds_posterior(paths[0]):
            from torchregress.cli.posteriors import predict_posteriors

            runs[command] = predict_posteriors
        elif unused := sorted((options.keys() | own.keys()) & {"draws", "prior"}):
            raise InputError(
                f"{unused[0]}= is for a posterior, which {paths[0]} does not hold. Leave it out."
            )
        print(*runs[command](*paths, own=own, layout=layout, **options), sep="\n")


def _imported(path: str) -> Any:
    from torchregress.methods.building import import_object

    return import_object(path)


def _complete(arguments: list[str]) -> None:
    """Answer the shell's request to complete COMP_LINE. Hydra completes what follows `train`."""
    line = os.environ.get("COMP_LINE", "")
    words = re.split(r"\s+", line.lstrip())[1:]
    if not any(word.startswith("query=") for word in arguments):
        _run("train", arguments)
    elif len(words) > 1 and words[0] == "train":
        os.environ["COMP_LINE"] = " ".join(["torchregress", *words[1:]])
        _run("train", arguments)
    elif words:
        names = list(COMMANDS) if len(words) == 1 else [f"{name}=" for name in OPTIONS.get(words[0], ())]
        print(*(name for name in names if name.startswith(words[-1])), sep="\n")


def _parse(command: str, arguments: list[str]) -> dict[str, Any]:
    known, options = OPTIONS[command], {}
    for argument in arguments:
        name, _, text = argument.partition("=")
        if name not in known:
            raise unknown("option", name, known)
        parse, example, _ = known[name]
        try:
            options[name] = parse(text)
        except ValueError:
            text = ""
        if not text:
            raise InputError(f"Cannot read {argument!r}. Write it as in {name}={example}.")
    if missing := [
        f"{name}={known[name][1]}" for name in _REQUIRED if name not in options and "model" in known
    ]:
        raise InputError(f"{command} also needs settings such as {' '.join(missing)}")
    return options


def usage(command: str) -> str:
    """A command's options, or else the commands, methods and data sets, a line each."""
    if command in OPTIONS:
        lines = {f"{name}={example}": meaning for name, (_, example, meaning) in OPTIONS[command].items()}
        return _section(
            f"torchregress {command} {'' if 'model' in OPTIONS[command] else 'FOLDER... '}OPTION=VALUE...",
            lines,
        )
    from torchregress._utils.configs import choices

    sections = [_section(f"{title} ({group}=NAME)", choices(group)) for group, title in GROUPS.items()]
    footer = "train also takes seed=0 coverage=0.9 output_dir=DIR. See also: torchregress predict --help"
    return "\n\n".join([_section("torchregress COMMAND OPTION=VALUE...", COMMANDS), *sections, footer])


def _section(title: str, lines: dict[str, str]) -> str:
    width = max(map(len, lines), default=0)
    return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in lines.items())])
