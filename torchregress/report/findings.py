"""Verdicts, and the tests that stand behind them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import torch
from scipy import special
from torch import Tensor

from torchregress._utils.errors import shell_word

LEVEL = 0.003
"""The chance that one check faults a correct model. With a dozen checks, that is under 5% for the page."""


_OF_THE_OLD_RUN = re.compile(r"[+~]*(method[.=]|output_dir=|resume=|calibration=(?!none))")


class Verdict(StrEnum):
    """A check fails only if the fault is both beyond chance and large enough to matter."""

    PASS = "pass"
    NOTE = "note"
    FAIL = "fail"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    """What one check saw.

    Attributes:
        text: The reason for the verdict, in a sentence or two.
        methods: Those to try instead, the most promising first.
        table: A header and its rows, as text.
    """

    verdict: Verdict
    text: str
    methods: Sequence[str] = ()
    table: Sequence[Sequence[str]] = field(default=(), repr=False)


def passed(text: str) -> Finding:
    return Finding(Verdict.PASS, text)


def skipped(text: str) -> Finding:
    return Finding(Verdict.SKIPPED, text)


def failed(text: str, *methods: str) -> Finding:
    return Finding(Verdict.FAIL, text, methods)


def first_remedy(findings: Mapping[str, Finding]) -> str | None:
    """The method to try first. Checks that name a cause come before those that see its symptoms."""
    failures = {key: each for key, each in findings.items() if each.verdict is Verdict.FAIL and each.methods}
    causes = (
        key
        for key in ("counts", "modes", "dependence", "collapse", "residuals", "tails", *failures)
        if key in failures
    )
    return next((failures[key].methods[0] for key in causes), None)


def suggestion(method: str, command: Sequence[str] | None, own_backbone: bool = False) -> str:
    """The command that tries another method on the same data, quoted for this system's shell.

    Without a `command` it is a call of `Regressor`, which passes a user's `own_backbone` on.

    Examples:
        >>> suggestion("mdn", ["torchregress", "train", "method=gaussian", "dataset.target=price"])
        'torchregress train dataset.target=price method=mdn'
    """
    if command is None:
        backbone = ", backbone=your_backbone" if own_backbone else ""
        return f'Regressor(method="{method}"{backbone})'
    kept = [word for word in command if not _OF_THE_OLD_RUN.match(word)]
    return " ".join(map(shell_word, [*kept, f"method={method}"]))


def largest(values: Tensor) -> tuple[float, int]:
    """The largest value, and its place among them all."""
    return float(values.max()), int(values.argmax())


def too_few(hits: Tensor | float, rows: Tensor | int, rate: Tensor | float) -> Tensor:
    """P(Binomial(rows, rate) ≤ hits).

    Examples:
        >>> too_few(0, 2, 0.5).item()
        0.25
    """
    return torch.as_tensor(
        special.bdtr(np.asarray(hits, float), np.asarray(rows, int), np.asarray(rate, float))
    )


def too_many(hits: Tensor | float, rows: Tensor | int, rate: Tensor | float) -> Tensor:
    """P(Binomial(rows, rate) ≥ hits)."""
    return too_few(rows - hits, rows, 1 - rate)


def above_zero(values: Tensor) -> Tensor:
    """The one-sided t-test's p-value that the mean of (n, ...) values is not positive."""
    t = (values.mean(0) / values.std(0) * math.sqrt(len(values))).nan_to_num()
    return torch.as_tensor(special.stdtr(len(values) - 1, -t.numpy()))


def number(value: Tensor | float) -> str:
    """Four significant digits.

    Examples:
        >>> number(12345.678), number(0.0123456), number(math.nan)
        ('12,346', '0.01235', '–')
    """
    if math.isnan(value := float(value)):
        return "–"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}".replace("inf", "∞")


def with_error(mean: float, error: float) -> str:
    """A mean and its standard error, both to the error's second digit.

    Examples:
        >>> with_error(4.02, 0.0231), with_error(4.02, math.nan)
        ('4.020 ± 0.023', '4.02')
    """
    if not (1e-6 < error < 1e9 and abs(mean) < 1e9):
        return number(mean) + (f" ± {error:.2g}" if error > 1e-12 * abs(mean) else "")
    decimals = max(0, 1 - math.floor(math.log10(error)))
    return f"{mean:,.{decimals}f} ± {error:,.{decimals}f}"
