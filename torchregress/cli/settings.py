"""From the command line, through Hydra, to settings of which every one will be used."""

import re
from argparse import Namespace
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchregress._utils.configs import CONFIGS
from torchregress._utils.errors import InputError, shell_word
from torchregress._utils.internals import hydra_parser
from torchregress.methods.config import Config, Spec, compose_spec, names_class

COLUMN_KEYS = (
    *("target", "id", "features", "drop", "weight", "group", "time", "split", "header"),
    *("exposure", "entry", "event", "lower", "upper", "propensity", "x_error", "y_error"),
)
"""The settings of `dataset` that name columns."""

_USED_BY_SUITES = ("suite", "coverage", "trainer", "output_dir", "resume", "provenance")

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
        options, flags = hydra_parser().parse_intermixed_args(arguments), list(arguments)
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
    return shell_word(f"{key}={quoted(text)}")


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


def resolved(config: DictConfig, own: Any) -> Spec:
    """The settings as plain data. All are interpolated but the names of columns, which may look like ${a}.

    Args:
        own: Hydra's own part of the config.
    """
    raw: Any = OmegaConf.to_container(config, resolve=False)
    has_columns = isinstance(raw.get("dataset"), dict) and "_target_" not in raw["dataset"]
    spec = {key: _value(config, key) for key in raw if key != "dataset" or not has_columns}
    if has_columns:
        spec["dataset"] = {
            key: value if key in COLUMN_KEYS else _value(config.dataset, key)
            for key, value in raw["dataset"].items()
        }
    # A key such as +root=/data has done its work once ${root} is replaced.
    texts = str([raw, *(OmegaConf.to_container(node, resolve=False) for node in (own.run, own.sweep))])
    variables = set(re.findall(r"\$\{\s*(?:oc\.select:\s*)?\.*(\w+)", texts)) - {"suite", *compose_spec({})}
    spec = {key: spec[key] for key in raw if key in spec and key not in variables}
    if own.job.chdir:
        table = spec["dataset"] if has_columns else {}
        for node, key in ((spec, "output_dir"), (spec, "resume"), (table, "path"), (table, "observed")):
            if node.get(key) is not None:
                node[key] = str(located(node[key], own))
    return spec


def located(path: Any, own: Any) -> Path:
    """A path as it was meant where the command began, although `hydra.job.chdir` may have left there."""
    return Path(own.runtime.cwd, str(path)) if own.job.chdir else Path(str(path))


def config_flags(own: Any) -> list[str]:
    """The words of the command line that told Hydra where the user's own configs are."""
    flags = []
    for source in own.runtime.config_sources:
        path = Path(source.path)
        if source.provider == "command-line":
            inside = path.is_relative_to(own.runtime.cwd)
            flags += ["--config-dir", str(path.relative_to(own.runtime.cwd) if inside else path)]
        elif source.provider == "main" and path.resolve() != CONFIGS.resolve():
            flags += ["--config-path", source.path]
    if own.job.config_name != "train":
        flags += ["--config-name", own.job.config_name]
    given: Any = OmegaConf.to_container(own.overrides.hydra, resolve=False)
    return flags + [word for word in given if key_of(word) == "hydra.searchpath"]


def checked(spec: Spec, given: Collection[str] = ()) -> Config:
    """The typed settings, once nothing in it is wrong or would be ignored.

    Args:
        given: The command line's dotted keys.
    """
    config = Config.parse(spec)
    if not isinstance(seconds := config.trainer.checkpoint_seconds, Real):
        raise InputError(f"trainer.checkpoint_seconds must be a number, not {seconds!r}.")
    if not isinstance(spec["objective"], str | None):
        raise InputError(f"objective must be one key of metrics.json, not {spec['objective']!r}.")
    if spec.get("suite") and (key := next(_ignored_by_suites(spec, given), None)):
        raise InputError(
            f"A suite would ignore {key}. Leave it out: the suite's own settings are {', '.join(_own(spec))}."
        )
    return config


def _value(node: DictConfig, key: str) -> Any:
    try:
        value = node[key]
        if not OmegaConf.is_config(value):
            return value
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise InputError(
            f"Cannot work out {error.full_key}: {str(error).splitlines()[0]}. "
            "Give that value, or write \\${ for the characters themselves."
        ) from None


def _own(spec: Spec) -> list[str]:
    return [f"suite.{key}" for key in spec["suite"] if key not in ("name", "_target_")]


def _ignored_by_suites(spec: Spec, given: Collection[str]) -> Iterator[str]:
    default = compose_spec({})
    named = {key.partition(".")[0] for key in given}
    for key in spec:
        if key not in _USED_BY_SUITES and (key in named or spec[key] != default[key]):
            yield key
    for key, value in spec["trainer"].items():
        # A suite's fits are neither logged nor checkpointed.
        changed = key in ("checkpoint_seconds", "rows_in_memory", "cv") and value != default["trainer"][key]
        if changed or names_class(value):
            yield f"trainer.{key}"
