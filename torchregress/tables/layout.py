"""The settings that say where a file's table is."""

import codecs
import re
from dataclasses import dataclass, fields
from typing import Any

from torchregress._utils.errors import InputError

SPACES = " "

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": SPACES, "whitespace": SPACES, "\\s+": SPACES}
_SEPARATOR_NAMES |= {"comma": ",", "semicolon": ";", "bar": "|"}


@dataclass
class Layout:
    r"""Where a file's table is. Whatever is None is found from the file. Each setting can be given as text.

    Attributes:
        separator: One character, or "tab", "comma", "semicolon" or "bar". "space" also reads aligned columns.
        header: The number of the line with the column names, from 1, and True for the first. If the file has
            none, a list of names, or False to call the columns x0, x1, ....
        sheet: A workbook's sheet, by name or else by number, from 1.
        encoding: That of a text file, by default UTF-8.

    Examples:
        >>> Layout(separator="tab", header="[mass, radius]")
        Layout(separator='\t', header=['mass', 'radius'], sheet=None, encoding=None)
    """

    separator: str | None = None
    header: Any = None
    sheet: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        self.separator = None if self.separator is None else _separator(str(self.separator))
        self.header = None if self.header is None else _header(self.header)
        self.sheet = None if self.sheet is None else str(self.sheet)
        self.encoding = None if self.encoding is None else _encoding(str(self.encoding))

    @classmethod
    def of(cls, dataset: dict[str, Any]) -> "Layout":
        """The layout that a `dataset` config describes."""
        return cls(**{name: dataset.get(name) for name in SETTINGS})

    @property
    def given(self) -> dict[str, Any]:
        """The settings that are not left to be found."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def header_line(self) -> int:
        """The number of the line that is said to hold the names, or 0."""
        return self.header if type(self.header) is int else 0


SETTINGS = tuple(setting.name for setting in fields(Layout))


def _separator(text: str) -> str:
    separator = _SEPARATOR_NAMES.get(text.lower(), text)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"separator must be one character, or tab, space, comma or semicolon, not {text!r}.")
    return separator


def _header(header: Any) -> Any:
    if isinstance(header, list | tuple) and header:
        return [str(name) for name in header]
    text = str(header).strip()
    if names := re.fullmatch(r"\[(.+)\]", text):
        return [name.strip().strip("'\"") for name in names[1].split(",")]
    if text.lower() in ("true", "false"):
        return 1 if text.lower() == "true" else False
    if re.fullmatch(r"[1-9][0-9]{0,5}", text):
        return int(text)
    raise InputError(
        f"header must be the number of the line with the column names, from 1, not {header!r}. For a file "
        "without them give header=false, or the names, as in header=[mass,radius]."
    )


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"Unknown encoding {name!r}. Common ones are utf-8, cp1252 and utf-16.") from None
    return codecs.lookup(name).name
