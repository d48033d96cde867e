"""`predict` for a posterior's file: summaries or draws for each observation, in the user's units."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchregress._utils.batches import chunks
from torchregress._utils.errors import InputError
from torchregress.cli.inputs import ROWS_AT_ONCE, load_arrays, refuse_overwrite
from torchregress.cli.predict import holds_predictions
from torchregress.inference import PosteriorEstimator
from torchregress.model import Part
from torchregress.model.model import seeded
from torchregress.model.storage import load_model
from torchregress.tables import Header, Layout, as_numbers, locate, read_table, write_batches

_OBSERVATIONS_AT_ONCE = 256
_MOST_DRAWS = 10**7


def read_observations(
    path: str, layout: Layout | None = None, ids: Sequence[str] = (), columns: Sequence[str] = ()
) -> tuple[np.ndarray, pd.DataFrame, list[str]]:
    """The observations of a file of arrays, or of a table, with their ids and the table's columns.

    Args:
        columns: Those of training, in whose order to read a table that has them all. Any other is read in
            its own order.
    """
    layout = layout or Layout()
    if Path(path).suffix.lower() in (".npy", ".npz"):
        if layout.given or ids:
            raise InputError(
                f"{path} holds arrays, which have no columns or layout. Leave out those options."
            )
        if (x := load_arrays(path).get("x")) is None or not x.ndim:
            raise InputError(f"{path} needs an array x, with the observations on its first axis.")
        return x, pd.DataFrame({"row": range(len(x))}), []
    table = read_table(path, text=ids, layout=locate(path, ids, layout, text=ids)[0])
    named = Header(table.columns).require(list(ids))
    if not len(entries := table.columns.drop(named)) or not len(table):
        raise InputError(f"{path} has no observations. Give a row for each, under a row of column names.")
    header = Header(entries)
    chosen = (
        header.require(list(columns))
        if columns and all(name in header for name in columns)
        else list(entries)
    )
    x = np.column_stack([as_numbers(table[name]) for name in chosen])
    return x, table[named] if named else pd.DataFrame({"row": range(len(x))}), chosen


def summary_table(
    estimator: PosteriorEstimator,
    observed: Any,
    names: Sequence[str],
    coverage: float,
    quantiles: Sequence[float] = (),
) -> pd.DataFrame:
    """Each parameter's moments, mode, credible interval and quantiles, and then the flags."""
    x = estimator.fitted.summaries.observations(observed)
    posterior, levels = estimator.fitted.posterior(x), sorted(set(quantiles))
    median, *others = posterior.quantiles([0.5, *levels]).unbind(1)
    figures = {"prediction": posterior.mean, "sd": posterior.stddev, "median": median, "mode": posterior.mode}
    figures |= dict(zip(("lower", "upper"), posterior.interval(coverage), strict=True))
    figures |= dict(zip((f"q{level}" for level in levels), others, strict=True))
    columns = {
        f"{name}_{kind}": values[:, j].numpy(force=True)
        for j, name in enumerate(names)
        for kind, values in figures.items()
    }
    return pd.DataFrame(columns | _flags(estimator, observed))


def predict_posteriors(
    model_path: str,
    source: str,
    output: str,
    *,
    layout: Layout,
    own: Mapping[str, Any],
    draws: int | None = None,
    quantiles: Sequence[float] = (),
    **options: Any,
) -> list[str]:
    """Write the posteriors of a file's observations, and return the lines that sum them up.

    Args:
        own: What makes the user's own `prior`, and the class of their `backbone`.
        draws: How many to write for each observation, in place of its summaries.
        options: The command's others, of which a posterior takes only `id`.
    """
    id_columns = options.pop("id", ())
    if unused := [*options, *(own.keys() - {"prior", "backbone"})]:
        raise InputError(f"{model_path} holds a posterior, which has no use for {unused[0]}=. Leave it out.")
    if draws is not None and (quantiles or not 0 < draws <= _MOST_DRAWS):
        raise InputError(f"draws must lie between 1 and {_MOST_DRAWS:,}, and takes the place of quantiles.")
    refuse_overwrite(output, [source, model_path], holds_predictions)
    metadata = load_model(model_path).metadata
    estimator = _load(model_path, metadata, own)
    names = metadata.get("names") or [f"theta_{j}" for j in range(estimator.fitted.prior.d)]
    x, ids, _ = read_observations(source, layout, id_columns, metadata.get("columns", ()))
    estimator.fitted.summaries.observations(x)
    flagged: dict[str, int] = {}

    def frames() -> Iterator[pd.DataFrame]:
        for rows in chunks(len(x), _OBSERVATIONS_AT_ONCE if draws is None else ROWS_AT_ONCE // draws):
            if draws is None:
                frame = summary_table(estimator, x[rows], names, metadata.get("coverage", 0.9), quantiles)
            else:
                frame = _draws_table(estimator, x[rows], names, draws)
            repeated = ids[rows].iloc[np.arange(len(ids[rows])).repeat(draws or 1)].reset_index(drop=True)
            if clashes := sorted(set(frame) & set(repeated)):
                raise InputError(f"The id column {clashes[0]!r} has the name of an output column. Rename it.")
            for flag in _FLAGS.keys() & set(frame):
                flagged[flag] = flagged.get(flag, 0) + int(frame[flag].sum()) // (draws or 1)
            yield pd.concat([repeated, frame], axis=1)

    with seeded(estimator.random_state or 0), warnings.catch_warnings(record=True) as caught:
        write_batches(output, frames())
    what = "summaries" if draws is None else f"{draws:,} draws"
    notes = [f"{_FLAGS[flag]}: {count:,} ({flag})." for flag, count in flagged.items() if count]
    notes += dict.fromkeys(str(each.message) for each in caught)
    return [f"Wrote {what} of each observation's posterior ({len(x):,} in all) to {output}.", *notes]


_FLAGS = {
    "other_observation": "Observations that the rounds were not run for, whose posteriors may be wrong",
    "far_outside": "Observations far outside all the simulations, whose posteriors are guesses",
}


def _flags(estimator: PosteriorEstimator, observed: Any) -> dict[str, np.ndarray]:
    fitted = estimator.fitted
    x = fitted.summaries.observations(observed)
    other = {} if fitted.observed is None else {"other_observation": fitted.is_other(x).numpy()}
    return other | {"far_outside": fitted.far_outside(x).numpy()}


def _draws_table(
    estimator: PosteriorEstimator, observed: Any, names: Sequence[str], count: int
) -> pd.DataFrame:
    posterior = estimator.fitted.posterior(estimator.fitted.summaries.observations(observed))
    draws = posterior.sample((count,)).transpose(0, 1).flatten(0, 1).numpy(force=True)
    flags = {name: values.repeat(count) for name, values in _flags(estimator, observed).items()}
    return pd.concat([pd.DataFrame(draws, columns=list(names)), pd.DataFrame(flags)], axis=1)


def _load(path: str, metadata: Mapping[str, Any], own: Mapping[str, Any]) -> PosteriorEstimator:
    prior = Part(own["prior"]).build() if "prior" in own else None
    embedding = Part(own["backbone"], metadata.get("backbone", {})).build() if "backbone" in own else None
    return PosteriorEstimator.load(path, prior, embedding)
