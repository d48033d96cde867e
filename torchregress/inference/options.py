"""Which of the command line's settings bear on a posterior."""

from torchregress._utils.errors import InputError
from torchregress.methods.config import Spec, compose
from torchregress.model.parts import build_loss, has_law

DEFAULTS = {
    "calibration": "none",
    "trainer.test_fraction": 0,
    "trainer.progress": False,
    # The prior sets the parameters' scale, and is continuous.
    "method.bend": False,
    "method.point_masses": False,
    # Simulators are smooth, so the trial that chooses these settings for tables is not worth its time.
    "backbone.frequency": 0.3,
    "backbone.dropout": 0.0,
}
FOR_TIES = {"method.bend": True, "method.point_masses": True}
"""For a density of simulations that many rows share, such as counts, on which a plain one would collapse."""

_UNUSED = (
    "method.region",
    "trainer.test_fraction",
    "trainer.logger",
    "trainer.checkpoint_seconds",
    "trainer.rows_in_memory",
)


def with_defaults(options: Spec, ties: bool = False) -> Spec:
    """The options, after those defaults for simulations that the chosen method and backbone take."""
    spec = compose({key: options[key] for key in options.keys() & {"method", "backbone"}})
    # A method with a family of its own, such as the Gaussian, stays what was asked for.
    defaults = DEFAULTS | (FOR_TIES if ties and "point_masses" in spec["method"] else {})
    known = {*spec, *(f"{group}.{key}" for group in ("method", "backbone", "trainer") for key in spec[group])}
    return {key: value for key, value in defaults.items() if key in known and key not in options} | options


def check_options(method: str, options: Spec, embedded: bool) -> None:
    """Refuse, before any training, an option that is unknown or that this method could not honour."""
    spec, default = compose(with_defaults(options)), compose(with_defaults({}))
    used = {"seed", "method", "backbone", "trainer"}
    # A range would be read in the parameters' working coordinates, and their range is the prior's to set.
    if method == "nle" or spec["constraint"]["name"] in ("none", "spectral_norm"):
        used.add("constraint")
    if spec["calibration"]["name"] == "none" or (method in ("npe", "nle") and spec["calibration"].get("law")):
        used.add("calibration")
    for key in options:
        group, _, name = key.partition(".")
        if group in used and key not in _UNUSED:
            continue
        value, usual = ((each[group] or {}).get(name) if name else each[group] for each in (spec, default))
        if value is not None and value != usual:
            raise InputError(f"The option {key!r} has no use in PosteriorEstimator's {method}. Leave it out.")
    if embedded and "trainer.folds" in options and spec["trainer"]["folds"] != 1:
        raise InputError(
            "With an embedding, all members validate on the rows that it held out. Leave out 'trainer.folds'."
        )
    if not has_law(build_loss(spec, 1, 1)):
        raise InputError(f"{method} needs a density, and {spec['method']['name']} has none. Use mdn or flow.")
