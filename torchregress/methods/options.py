"""The settings under `trainer` that are handed on to Lightning's Trainer, and those that cannot be."""

import inspect
from numbers import Real

from lightning.pytorch import Trainer

from torchregress._utils.errors import InputError, require_known
from torchregress.model.config import Spec, defaults, names_class

_REFUSED = {
    "Each stage validates on all of its rows after every epoch. See trainer.validation_fraction": (
        "check_val_every_n_epoch",
        "limit_val_batches",
        "num_sanity_val_steps",
        "val_check_interval",
    ),
    "Testing and prediction do not go through a Trainer. See trainer.test_fraction": (
        "inference_mode",
        "limit_predict_batches",
        "limit_test_batches",
    ),
    "The run starts its own processes and shares out each batch. See trainer=ddp": (
        "num_nodes",
        "plugins",
        "strategy",
        "use_distributed_sampler",
    ),
    "The run has its own progress bar and log. See trainer.progress and trainer.logger": (
        "enable_autolog_hparams",
        "enable_model_summary",
        "enable_progress_bar",
        "log_every_n_steps",
    ),
    "The run keeps its own checkpoint. See trainer.checkpoint_seconds": (
        "enable_checkpointing",
        "model_registry",
    ),
    "It would switch off parts that the stages need. For a short run, set trainer.max_epochs": (
        "barebones",
        "fast_dev_run",
    ),
    "The stages draw their own batches. See trainer.batch_size": (
        "overfit_batches",
        "reload_dataloaders_every_n_epochs",
    ),
}


def extra_keys(settings: Spec) -> list[str]:
    """The keys that were added to `trainer`."""
    own = defaults()["trainer"]
    return [key for key in settings if key not in own]


def lightning_options(settings: Spec) -> Spec:
    """The added settings, as arguments of `Trainer`. One that it would not use is refused, with the reason.

    Examples:
        >>> lightning_options({"learning_rate": 0.01, "accumulate_grad_batches": 4})
        {'accumulate_grad_batches': 4}
    """
    options = {key: settings[key] for key in extra_keys(settings)}
    known = {f"trainer.{key}" for key in (*inspect.signature(Trainer).parameters, *defaults()["trainer"])}
    require_known("option", (f"trainer.{key}" for key in options), known)
    for reason, keys in _REFUSED.items():
        if refused := [key for key in keys if key in options]:
            raise InputError(f"trainer.{refused[0]} cannot be set. {reason}.")
    for key, value in options.items():
        # The settings go into the model's file, from which they may come back as options.
        if key == "callbacks" or names_class(value) or not isinstance(value, Real | str | dict | None):
            raise InputError(
                f"trainer.{key} takes objects only on the command line. In Python, give them to a Trainer "
                "of your own, with RegressionModule."
            )
    return options
