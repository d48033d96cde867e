"""The command line, as Hydra needs it to be written."""

import re
import shlex
import sys
from argparse import Namespace
from dataclasses import dataclass

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from torchregress._utils.errors import InputError
from torchregress.cli.settings import COLUMN_KEYS

SUITE_SWEEP = "sweep"
"""The job's name when `-m` is given to one suite, which is a sweep already and launches its own jobs."""

_NAMING = {"output_dir", "resume", *(f"dataset.{key}" for key in (*COLUMN_KEYS, "path", "sheet"))}
_ELEMENT = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|\$\{[^}]*\}|(?:\\.|[^\[\]{},'"])+""")
_LITERAL = re.compile(r"[+-]?([\d_.]+(e[+-]?[\d_]+)?|inf|nan)|true|false", re.IGNORECASE)


@dataclass
class Command:
    """A command line's overrides, and its flags both as written and as parsed."""

    overrides: list[str]
    flags: list[str]
    options: Namespace

    @classmethod
    def parse(cls, arguments: list[str]) -> "Command":
        """Take overrides and flags in any order. Hydra takes the overrides only in one unbroken stretch."""
        options, flags = get_args_parser().parse_intermixed_args(arguments), list(arguments)
        for word in options.overrides:
            flags.remove(word)
        modes = [options.run, options.multirun, options.cfg, options.info, options.shell_completion]
        if sum(map(bool, modes)) > 1 or (options.resolve and not options.cfg):
            raise InputError(
                "Give at most one of -m, --run, --cfg and --info, and --resolve only with --cfg."
            )
        return cls([as_written(word) for word in options.overrides], flags, options)

    @property
    def keys(self) -> set[str]:
        return {key_of(word) for word in self.overrides}

    @property
    def implies_table(self) -> bool:
        """Whether it gives a table's path, but chooses no data set."""
        return "dataset.path" in self.keys and not self.keys & {"dataset", "resume"}

    @property
    def has_own_configs(self) -> bool:
        files = (self.options.config_dir, self.options.config_path, self.options.config_name)
        return any(files) or "hydra.searchpath" in self.keys

    def for_hydra(self, *first: str) -> list[str]:
        """The arguments, with some overrides in front."""
        overrides, flags = [*first, *self.overrides], self.flags
        if "resume" in self.keys:
            if self.options.multirun:
                raise InputError(
                    "A sweep needs no resume=. Run its command again, and it goes on where it stopped."
                )
            # A resumed run has its data set from its folder, so Hydra does not know the table's keys.
            overrides = [f"++{word}" if word.startswith("dataset.") else word for word in overrides]
        if self.options.multirun and "suite" in self.keys and "hydra/sweeper" not in self.keys:
            parsed = OverridesParser.create().parse_overrides(overrides)
            if not any(each.is_sweep_override() for each in parsed):
                overrides.insert(0, f"hydra.job.name={SUITE_SWEEP}")
                flags = [flag for flag in flags if flag not in ("-m", "--multirun")]
        return [*overrides, *flags]


def key_of(override: str) -> str:
    """An override's dotted key, without the + or ~ in front."""
    return override.partition("=")[0].lstrip("+~")


def as_written(override: str) -> str:
    """Quote the names that Hydra would take for numbers and respell, and a separator that it cannot read.

    Examples:
        >>> as_written("dataset.target=[3.10,1e3,y,7]"), as_written("output_dir=2027_01")
        ("dataset.target=['3.10','1e3',y,7]", "output_dir='2027_01'")
    """
    key, equals, value = override.partition("=")
    setting = ".".join(key_of(override).split(".")[:2])
    if setting == "dataset.separator" and len(value) == 1:
        return key + equals + quoted(value)
    # A header is a list of names, or else a line's number or false.
    if setting not in _NAMING or (setting == "dataset.header" and not value.startswith("[")):
        return override
    quote = _quote_pair if value.startswith("{") else _quote
    return key + equals + _ELEMENT.sub(lambda element: quote(element[0]), value)


def for_shell(key: str, text: str) -> str:
    """An override that reaches the run as `text`, through this system's shell and Hydra's grammar."""
    if re.fullmatch(r"[\w./:-]+", text, re.ASCII) and text.lower() != "null":
        return f"{key}={text}"
    word = f"{key}={quoted(text)}"
    # Neither cmd nor PowerShell joins POSIX's adjacent quotes.
    return f'"{word}"' if sys.platform == "win32" else shlex.quote(word)


def quoted(text: str) -> str:
    """Text as a value in Hydra's grammar, which is not interpolated."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def _quote(element: str) -> str:
    if not _LITERAL.fullmatch(name := element.strip()):
        return element
    read = OverridesParser.create().parse_override(f"key={name}").value()
    return element if str(read) == name else quoted(name)


def _quote_pair(element: str) -> str:
    key, colon, value = element.partition(":")
    if colon and _quote(key) != key:
        raise InputError(
            f"Hydra would read the name {key.strip()} as a number, and cannot quote a key on the command "
            "line. Give this mapping in a config file, with the name in quotes."
        )
    return key + colon + _quote(value)
