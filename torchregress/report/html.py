"""Filling in a template, with every value escaped."""

import os
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from torchregress._utils.files import atomic

_TEMPLATES = Environment(
    loader=PackageLoader("torchregress.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def write_page(path: str | os.PathLike[str], template: str, **values: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(_TEMPLATES.get_template(template).render(values), "utf-8")
