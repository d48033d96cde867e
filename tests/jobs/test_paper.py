"""The tables of `compare`: their formats, columns, names and paired differences."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from examples import paper
from torchregress.cli import main
from torchregress.cli.folders import read_config
from torchregress.report.typesetting import latex, markdown


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The example's folder, and the table that it wrote."""
    folder = tmp_path_factory.mktemp("paper")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, paper.main(folder)


@pytest.fixture
def runs(study, tmp_path, monkeypatch):
    """A copy of its runs, by method and seed."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(study[0] / "runs", "runs")
    specs = {path.parent: read_config(path.parent) for path in Path("runs").rglob("metrics.json")}
    return {(spec["method"]["name"], spec["seed"]): path for path, spec in specs.items()}


def test_the_example(study):
    assert r"dataset & method & runs & coverage & coverage\_diff & nll & nll\_diff \\" in study[1]
    assert re.search(
        r"^heavy\\_tails & student\\_t & 3 & .* & \$-\$0\.\d+ \$\\pm\$ [\d.]+ \\\\$", study[1], re.M
    )


def test_differences_are_those_of_a_paired_t_test_and_need_a_partner(runs, capsys):
    nll = {key: json.loads((path / "metrics.json").read_text())["nll"] for key, path in runs.items()}
    for seeds in (range(3), range(2)):
        main(["compare", "runs", "columns=nll", "baseline=method=gaussian", "output=table.csv"])
        line = pd.read_csv("table.csv", index_col="method").loc["student_t"]
        peer = stats.ttest_rel(*([nll[name, seed] for seed in seeds] for name in ("student_t", "gaussian")))
        assert line["nll_diff_mean"] / line["nll_diff_sem"] == pytest.approx(peer.statistic)
        assert ("1 runs have no" in capsys.readouterr().err) == (len(seeds) == 2)
        shutil.rmtree(runs["gaussian", 2], ignore_errors=True)


@pytest.mark.parametrize("name", ["table.md", "table.tex"])
def test_a_table_replaces_itself_but_not_a_paper_that_ends_in_it(runs, name):
    for _ in range(2):
        main(["compare", "runs", f"output={name}"])
    Path(name).write_text("Results\n\n" + Path(name).read_text("utf-8"), "utf-8")
    with pytest.raises(SystemExit, match="not an earlier comparison"):
        main(["compare", "runs", f"output={name}"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("columns=[rsme]", "Did you mean 'rmse'"),
        ("baseline=mdn", "gaussian, student_t"),
        ("baseline=seed=0", "dataset, method"),
        ("colums=nll", "Did you mean 'columns'"),
    ],
)
def test_an_unknown_choice_is_refused(runs, option, message):
    with pytest.raises(SystemExit, match=message):
        main(["compare", "runs", option])


def test_names_stay_text():
    table = [["name"], ["[a](b) <i>\n_c_ d_e | \\input{f} 5% $x$"]]
    assert markdown(table, 1).endswith(r"| \[a\](b) \<i\> \_c\_ d_e \| \\input{f} 5% \$x\$ |")
    assert r"d\_e \textbar{} \textbackslash{}input\{f\} 5\% \$x\$ \\" in latex(table, 1)
    assert "\n{[}a{]}" in latex(table, 1)
