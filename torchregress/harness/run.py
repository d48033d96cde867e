"""One run: fit, test, write the folder, and say how it went."""

import time
from typing import Any

import pandas as pd

from torchregress.evaluation import evaluate
from torchregress.harness.folders import run_folder, write_config, write_json
from torchregress.harness.sources import load_rows
from torchregress.methods import fit
from torchregress.spec import Spec
from torchregress.storage import save_model
from torchregress.tables import write_batches


def run(spec: Spec) -> float | None:
    """Returns the mean log-volume of the test rows' regions, for a sweeper to minimise."""
    folder, rows = run_folder(spec), load_rows(spec["dataset"], spec["seed"])
    started = time.perf_counter()
    fitted = fit(spec, rows)
    facts = fitted.facts | {"fit_seconds": time.perf_counter() - started}
    model, test = fitted.model, fitted.data.test
    write_config(folder, spec)
    save_model(model, folder / "model.pt")
    metrics = facts | evaluate(model, test)
    columns = dict(
        zip(("prediction", "lower", "upper"), (model.point(test), *model.interval(test)), strict=True)
    )
    table = {
        f"{name}_{kind}": values[:, j]
        for j, name in enumerate(model.targets)
        for kind, values in columns.items()
    }
    write_batches(
        folder / "predictions.csv", [pd.concat([test.ids, pd.DataFrame(table, test.ids.index)], axis=1)]
    )
    write_json(folder / "metrics.json", metrics)
    print(summary(metrics), f"Results are in {folder}", sep="\n")
    return metrics.get("log_volume")


def summary(metrics: dict[str, Any]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in metrics.items())
