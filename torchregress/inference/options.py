"""Which of the command line's settings bear on a posterior."""

from torchregress.errors import InputError
from torchregress.model.parts import build_loss, has_law
from torchregress.spec import Spec, compose

BASE = {"calibration": "none", "trainer.test_fraction": 0, "trainer.progress": False, "method.bend": False}
SMOOTH = {"frequency": 0.3, "dropout": 0.0}
"""Simulators are smooth, so the trial that chooses these settings for tables is not worth its time."""

_UNUSED = (
    "method.region",
    "trainer.test_fraction",
    "trainer.logger",
    "trainer.checkpoint_seconds",
    "trainer.rows_in_memory",
)


def with_defaults(options: Spec) -> Spec:
    """The options, on top of the defaults that suit simulations."""
    backbone = compose({key: options[key] for key in options.keys() & {"backbone"}})["backbone"]
    return BASE | {f"backbone.{key}": value for key, value in SMOOTH.items() if key in backbone} | options


def check_options(method: str, options: Spec, embedded: bool) -> None:
    """Refuse, before any training, an option that is unknown or that this method could not honour."""
    spec, default = compose(with_defaults(options)), compose(with_defaults({}))
    used = {"seed", "method", "backbone", "trainer"}
    # A range would be read in the parameters' working coordinates, and their range is the prior's to set.
    if method == "nle" or spec["constraint"]["name"] in ("none", "spectral_norm"):
        used.add("constraint")
    if spec["calibration"]["name"] == "none" or (method in ("npe", "nle") and spec["calibration"].get("law")):
        used.add("calibration")
    for key, value in options.items():
        group, _, name = key.partition(".")
        if group in used and key not in _UNUSED:
            continue
        usual = default[group].get(name) if name else default[group]
        if value is not None and value != usual:
            raise InputError(f"The option {key!r} has no use in PosteriorEstimator's {method}. Leave it out.")
    if embedded and options.get("trainer.folds", 1) != 1:
        raise InputError(
            "With an embedding, all members validate on the rows that it held out. Leave out 'trainer.folds'."
        )
    if not has_law(build_loss(spec, 1, 1)):
        raise InputError(f"{method} needs a density, and {spec['method']['name']} has none. Use mdn or flow.")
