import numpy as np
import pytest
import torch

from torchregress import Regressor
from torchregress.report import Verdict, checklist, plot_regions, write_report
from torchregress.report.evaluation import gather
from torchregress.tables import Rows

KINDS = {
    "ratings": lambda z: np.clip(np.round(3.5 + z), 1, 5),
    "zeros": lambda z: np.maximum(z - 1, 0),
    "cap": lambda z: np.minimum(10 + z, 11.5),
}


def table(kind, n, seed, d=1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3))
    z = x[:, :d] + 0.7 * rng.normal(size=(n, d))
    return x, np.column_stack([KINDS[kind](z[:, 0]), z[:, 1:]])


def fitted(kind, d=1):
    options = {"method.members": 1, "trainer.max_epochs": 10, "trainer.progress": False}
    return Regressor("mdn", options=options).fit(*table(kind, 1000, 0, d)).model_


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    return fitted(request.param), *table(request.param, 400, 1)


def test_a_sound_model_passes_and_its_probabilities_meet_no_density(case, tmp_path):
    model, x, y = case
    evidence = gather(model, Rows.from_arrays(x, y))
    findings = write_report(tmp_path / "report.html", evidence)
    assert evidence.has_atoms
    assert [key for key, finding in findings.items() if finding.verdict is Verdict.FAIL] == []
    header, own, *baselines = findings["scores"].table
    assert [row[header.index("NLL")] == "–" for row in (own, *baselines)] == [False, True, True]
    lower, upper = evidence.region.bounds()
    assert evidence.single_valued.tolist() == (lower == upper)[:, 0].tolist()


def test_targets_that_are_ruled_out_are_counted(case):
    model, x, y = case
    y = y.copy()
    y[:2] = -1 if y.min() == 0 else 20
    finding = checklist(gather(model, Rows.from_arrays(x, y)))["scores"]
    assert finding.verdict is Verdict.NOTE
    assert "rules out the targets of 2 of 400 rows" in finding.text


def test_remedies_keep_the_point_masses(case):
    model, x, y = case
    findings = checklist(gather(model, Rows.from_arrays(-x, y)))
    assert findings["pit"].verdict is Verdict.FAIL
    assert {name for finding in findings.values() for name in finding.methods} == {"flow"}


def test_a_region_of_one_value_is_drawn():
    x, y = table("zeros", 40, 1)
    region = fitted("zeros").region(Rows.from_arrays(x))
    (axis,) = plot_regions(region, torch.tensor(y), ["y"]).axes
    (ticks,) = (line.get_ydata() for line in axis.lines if line.get_marker() == "_")
    assert set(np.asarray(ticks)) == {0}
    assert len(ticks) >= (region.bounds()[1] == 0).sum() > 0


@pytest.mark.parametrize("d", [2, 3])
def test_ratings_beside_other_targets_are_drawn_as_bands(d):
    model, (x, y) = fitted("ratings", d), table("ratings", 3, 1, d)
    region = model.region(Rows.from_arrays(x))
    for axis in plot_regions(region, torch.tensor(y), list("abc"), point_masses=True).axes:
        across = axis.collections[0].get_paths()[0].vertices[:, 0]
        # Neighbouring bands would meet at 0.5.
        assert 0 < np.abs(across - across.round()).max() < 0.47
