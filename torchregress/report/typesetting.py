"""Tables of text as Markdown and as LaTeX, in which a user's names stay text."""

import re
from collections.abc import Sequence

Table = Sequence[Sequence[str]]
"""A header and its rows."""

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
"""An underscore inside a word starts no emphasis."""

_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    # Braces keep a bracket or a star that starts a row from being read as an option of the \\ before it.
    | {char: f"{{{char}}}" for char in "[]*"}
    | {
        char: f"\\text{name}{{}}"
        for char, name in {"\\": "backslash", "~": "asciitilde", "^": "asciicircum"}.items()
    }
    | {char: f"\\text{name}{{}}" for char, name in {"<": "less", ">": "greater", "|": "bar"}.items()}
    | {"±": r"$\pm$", "∞": r"$\infty$", "–": "--"}
)


def markdown(table: Table, keys: int) -> str:
    """A table of GitHub's Markdown, whose first `keys` columns are text and the others figures.

    Examples:
        >>> print(markdown([["method", "log_volume"], ["a|b", "1.0 ± 0.1"]], keys=1))
        | method | log_volume |
        |:--|--:|
        | a\\|b | 1.0 ± 0.1 |
    """
    header, *rows = (
        "| " + " | ".join(_MARKDOWN.sub(r"\\\g<0>", _one_line(cell)) for cell in row) + " |" for row in table
    )
    return "\n".join([header, "|" + keys * ":--|" + (len(table[0]) - keys) * "--:|", *rows])


def latex(table: Table, keys: int) -> str:
    r"""A `tabular` with the rules of booktabs, whose first `keys` columns are text and the others figures.

    Examples:
        >>> print(latex([["method", "log_volume"], ["a", "-1.0 ± 0.1"]], keys=1))
        \begin{tabular}{lr}
        \toprule
        method & log\_volume \\
        \midrule
        a & $-$1.0 $\pm$ 0.1 \\
        \bottomrule
        \end{tabular}
    """

    def line(row: Sequence[str]) -> str:
        cells = [_one_line(cell).translate(_LATEX) for cell in row]
        return " & ".join(cells[:keys] + [re.sub(r"^-(?!-)", "$-$", cell) for cell in cells[keys:]]) + r" \\"

    header, *rows = map(line, table)
    start = rf"\begin{{tabular}}{{{keys * 'l'}{(len(table[0]) - keys) * 'r'}}}"
    return "\n".join([start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)
