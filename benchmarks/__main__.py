"""Run benchmarks on one thread, and print a table for each."""

import argparse
import inspect
import json
import platform
import sys
from importlib import import_module, metadata
from itertools import groupby
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType

import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from benchmarks.peers import skip


def discover() -> dict[str, ModuleType]:
    names = [found.name for found in iter_modules([str(Path(__file__).parent)]) if found.name != "__main__"]
    modules = {name: import_module(f"benchmarks.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "run")}


def measure(name: str, module: ModuleType, data: Path | None, quick: bool) -> list[dict]:
    """A benchmark's rows, or none if it lacks a package or a file."""
    arguments = dict(getattr(module, "QUICK", {})) if quick else {}
    parameters = inspect.signature(module.run).parameters
    arguments |= {"quick": quick} if "quick" in parameters else {}
    if wanted := parameters.get("data"):
        if data is None and wanted.default is wanted.empty:
            return skip(name, "it needs --data FOLDER")
        arguments["data"] = data
    torch.manual_seed(0)
    try:
        return module.run(**arguments)
    except ModuleNotFoundError as error:
        return skip(name, f"{error.name} is not installed")
    except FileNotFoundError as error:
        return skip(name, f"there is no {error.filename}")


def tables(rows: list[dict]) -> str:
    """Successive rows that begin with the same key make one table."""
    frames = (pd.DataFrame(part) for _, part in groupby(rows, lambda row: next(iter(row))))
    return "\n\n".join(frame.to_string(index=False, na_rep="", float_format=_figure) for frame in frames)


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def machine() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("torch", "lightning", "scikit-learn")}
    return {"platform": platform.platform(), "python": platform.python_version()} | packages


def main(arguments: list[str] | None = None) -> None:
    found = discover()
    listing = "\n".join(f"  {name:13}{inspect.getdoc(each).splitlines()[0]}" for name, each in found.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"benchmarks:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default all")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="where the data sets are")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that everything runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in options.names if name not in found]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {', '.join(found)}.")
    if options.data and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder.")

    torch.set_num_threads(1)
    results: dict = {"machine": machine(), "quick": options.quick, "benchmarks": {}}
    for name in options.names or found:
        print(f"\n# {name}\n\n{inspect.getdoc(found[name])}\n", flush=True)
        with threadpool_limits(1):
            rows = measure(name, found[name], options.data and options.data.resolve(), options.quick)
        print(tables(rows), flush=True)
        # pandas knows NumPy's numbers, and writes those that JSON lacks as null.
        results["benchmarks"][name] = json.loads(pd.Series(rows, dtype=object).to_json(orient="values"))
        if options.json:
            options.json.write_text(json.dumps(results, indent=1), "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
