"""Every use of Lightning's and Hydra's private API, so that an upgrade of either can break only this file.

Each function imports what it needs, since predicting from a saved model imports neither library.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from torchregress._utils.errors import InputError

if TYPE_CHECKING:
    from argparse import ArgumentParser

    from lightning.pytorch import LightningModule, Trainer

_COMPOSING = threading.RLock()
"""The parsers that Hydra and OmegaConf generate share their caches between threads."""


def attached_trainer(module: "LightningModule") -> "Trainer | None":
    """The module's Trainer, or None where `module.trainer` would raise."""
    return module._trainer


def transfer_batch(module: "LightningModule", batch: Any) -> Any:
    """A batch on the module's device, through the transfer hooks of the module or its data module."""
    return module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch))


def loader_of(trainer: "Trainer", split: Literal["train", "val"]) -> Any:
    """A fresh loader from the data module, or the one given to `fit`, or None if there is neither.

    Unlike `trainer.train_dataloader`, it is there from `setup` and `configure_model` onwards.
    """
    loops = {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop}
    source = loops[split]._data_source  # type: ignore[attr-defined]
    return source.dataloader() if source.instance is not None and source.is_defined() else None


def leave_signals_alone(trainer: "Trainer") -> None:
    """Keep a Trainer from handling signals. Its handler would turn SIGTERM into an exit with status 0."""
    _disable(trainer._signal_connector, "register_signal_handlers")
    # Under DDP it would also ask after that handler in every step, and so wait for the GPU.
    _disable(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def dump_checkpoint(trainer: "Trainer") -> dict[str, Any]:
    """What `save_checkpoint` would write, without waiting for the other processes."""
    return trainer._checkpoint_connector.dump_checkpoint()


def hydra_callbacks(config: Any) -> Any:
    """The callbacks under `hydra.callbacks`, as a `HydraContext` takes them."""
    from hydra._internal.callbacks import Callbacks

    return Callbacks(config)


def hydra_parser() -> "ArgumentParser":
    """The parser of a Hydra application's command line."""
    from hydra._internal.utils import get_args_parser

    return get_args_parser()


def compose_config(folders: Sequence[str], name: str, overrides: Sequence[str]) -> dict[str, Any]:
    """The config that Hydra composes, as plain data, unresolved and without the `hydra` node.

    It neither reads nor changes the state of a Hydra application that is running, and any thread may call it.

    Args:
        folders: Where to look for each file. The first that has it wins.
        name: The primary config, without ".yaml".
        overrides: As on the command line.

    Raises:
        InputError: With Hydra's message, and its exception as the cause.
    """
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
    from hydra._internal.defaults_list import create_defaults_list
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException
    from hydra.types import RunMode
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    # These are the steps of `load_configuration`, less Hydra's own settings, which take most of its time.
    with _COMPOSING, _keeping_version_base():
        loader, repository = ConfigLoaderImpl(ConfigSearchPathImpl()), _repository(folders)
        try:
            parsed = OverridesParser.create().parse_overrides(list(overrides))
            parsed = [each for each in parsed if not each.is_hydra_override()]
            loader.validate_sweep_overrides_legal(parsed, RunMode.RUN, from_shell=False)
            chosen = create_defaults_list(repository, name, parsed, prepend_hydra=False, skip_missing=False)
            config = loader._compose_config_from_defaults_list(chosen.defaults, repository)
            OmegaConf.set_struct(config, True)
            loader._apply_overrides_to_config(chosen.config_overrides, config)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise InputError(str(error)) from error
    plain: Any = OmegaConf.to_container(config, resolve=False)
    plain.pop("hydra", None)
    return plain


def _repository(folders: Sequence[str]) -> Any:
    """The files of these folders alone: no plugin is scanned, and no `ConfigStore` is consulted."""
    from hydra._internal.config_repository import ConfigRepository
    from hydra._internal.core_plugins.file_config_source import FileConfigSource

    class Files(ConfigRepository):
        def __init__(self) -> None:
            self.sources = [FileConfigSource("main", str(folder)) for folder in folders]
            self.loaded: dict[str, Any] = {}

        def load_config(self, config_path: str) -> Any:
            if config_path not in self.loaded:
                result = self.loaded[config_path] = super().load_config(config_path)
                if result is not None:
                    # Or else Hydra would merge it with any stored schema of the same name.
                    result.is_schema_source = True
                    entries = result.defaults_list or []
                    result.defaults_list = [each for each in entries if not _configures_hydra(each)]
            return self.loaded[config_path]

    return Files()


def _configures_hydra(entry: Any) -> bool:
    """Whether an entry of a defaults list chooses in one of Hydra's own groups."""
    return (getattr(entry, "group", None) or "").lstrip("/").startswith("hydra/")


@contextmanager
def _keeping_version_base() -> Iterator[None]:
    """Hydra fixes its `version_base` when it first reads it, which is for an application to do."""
    from hydra.version import _UNSPECIFIED_, VersionBase

    state = VersionBase.instance()
    before = state.version_base
    try:
        yield
    finally:
        if before is _UNSPECIFIED_:
            state.version_base = before


def _disable(owner: object, method: str) -> None:
    # Reading it first makes a renamed method an error, where assigning alone would do nothing.
    getattr(owner, method)
    setattr(owner, method, lambda: None)
