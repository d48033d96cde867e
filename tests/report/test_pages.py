import base64
import math
import shlex
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

from torchregress import report
from torchregress._utils.errors import InputError
from torchregress.cli.run import summary
from torchregress.regions import Box, Intervals

NAMES = ["<script>alert(1)</script>", "$x$", "${a}", r"$\frac$ 温度 'q'"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.commands, self.plots, self.links = [], [], [], [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "img":
            svg = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.plots.append("".join(ElementTree.fromstring(svg).itertext()))

    def handle_data(self, data):
        self.text.append(data)
        if self.tags[-1:] == ["pre"] and data.strip():
            self.commands.append(data)


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_the_page_the_plots_and_the_commands(faulty, tmp_path):
    evidence = faulty("diagonal modes", targets=NAMES[1:], features=NAMES, method=NAMES[0])
    kept = ["torchregress", "train", f"dataset.target=[{','.join(NAMES)}]", "dataset.path=my data; ls.csv"]
    command = [*kept, "method=gaussian", "+method.members=2", "output_dir=old"]
    report.write_report(tmp_path / "report.html", evidence, {NAMES[0]: None}, command, NAMES)
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert all(name in "".join(page.text) for name in NAMES)
    assert all(name in "".join(page.plots) for name in NAMES[1:])
    assert shlex.split(page.commands[0]) == [*kept, "method=mdn"]


@pytest.mark.parametrize(("name", "plots"), [("counts", 6), ("quantiles", 5), ("point", 4), ("two modes", 7)])
def test_every_kind_of_prediction_gets_a_page(sound, tmp_path, name, plots):
    evidence, state = sound(name), torch.get_rng_state()
    report.write_report(tmp_path / "report.html", evidence)
    page = Page(tmp_path / "report.html")
    assert len(page.plots) == plots
    assert "never conditional" in page.text
    assert any(text.startswith("None of") for text in page.text)
    assert torch.equal(state, torch.get_rng_state())


def test_plots_are_figures_that_pyplot_never_sees(sound):
    pyplot = sys.modules.get("matplotlib.pyplot")
    before = pyplot and pyplot.get_fignums()
    figure = report.plot_pit(evidence := sound("gaussian"))
    assert isinstance(figure, Figure)
    assert figure.axes[0].patches[-1].get_data().values.tolist() == pytest.approx(
        evidence.pit.histc(10, 0, 1) / 60
    )
    assert (sys.modules.get("matplotlib.pyplot"), pyplot and pyplot.get_fignums()) == (pyplot, before)
    with pytest.raises(InputError, match="whole distribution"):
        report.plot_pit(sound("point"))


def test_a_region_in_two_pieces_is_drawn_with_its_gap():
    region = Intervals(torch.tensor([[0.0, 5.0]]), torch.tensor([[1.0, 7.0]]))
    (bars,) = report.plot_regions(region, torch.tensor([[3.0]]), ["y"]).axes[0].collections
    assert [segment[:, 1].tolist() for segment in bars.get_segments()] == [[0, 1], [5, 7]]


@pytest.mark.parametrize("d", [2, 3])
def test_the_outline_of_a_box_is_the_box(d):
    box = Box(torch.zeros(1, d), torch.tensor([[2.0, 10.0, 1.0]])[:, :d])
    (shape,) = report.plot_regions(box, torch.ones(1, d), ["a", "b", "c"]).axes[0].collections
    corners = shape.get_paths()[0].get_extents().get_points()
    np.testing.assert_allclose(corners / [2, 10], [[0, 0], [1, 1]], atol=0.05)


def test_the_summary_names_the_problem_and_its_cure(faulty):
    text = summary(
        {"n_test": 600, "coverage": 0.9, "nll": None}, report.checklist(faulty("overdispersed")), ["run"]
    )
    assert "overdispersed" in text
    assert text.endswith("run method=negative_binomial")


ROWS = [
    {
        "data": data,
        "method": method,
        "seed": seed,
        "rmse": seed**2 + len(method),
        "$v$": math.inf,
        "nll": None,
    }
    | ({"nll": 0.5 * seed} if method == "b" else {})
    for data in NAMES[:2]
    for method in ("b", "aa")
    for seed in range(3)
]


def test_summarise_gives_means_and_standard_errors_in_order():
    table = report.summarise(ROWS, ["data", "method"])
    assert list(table.index) == [(data, method) for data in NAMES[:2] for method in ("b", "aa")]
    assert list(table.columns.unique(0)) == ["rmse", "$v$", "nll"]
    assert table["rmse"].iloc[0].tolist() == pytest.approx([8 / 3, stats.sem([1, 2, 5]), 3])
    with pytest.raises(InputError, match="Did you mean 'method'"):
        report.summarise(ROWS, ["metod"])


@pytest.mark.parametrize("keys", [["data"], ["data", "method"]])
def test_a_suite_page_keeps_names_as_text(tmp_path, keys):
    report.write_suite_report(tmp_path / "report.html", ROWS, keys, title=NAMES[0])
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert {NAMES[0], "∞", "2.7 ± 1.2" if len(keys) == 2 else "3.17 ± 0.79"} <= set(page.text)
    assert all(name in page.plots[0] for name in ("$x$", "$v$"))
