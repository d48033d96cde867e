"""The benchmarks' command, and the peers' geometry. No time is judged here."""

import json
import math

import numpy as np
import pytest
from scipy import stats

from benchmarks import __main__ as command
from benchmarks import drift, interfaces, own_backbone, peers, regions


def test_the_command_prints_and_writes_rows_and_skips_what_lacks_data(tmp_path, capsys):
    command.main(["metrics", "--quick", "densities", "--json", str(tmp_path / "rows.json")])
    printed, written = capsys.readouterr(), json.loads((tmp_path / "rows.json").read_text())["benchmarks"]
    assert "energy_score" in printed.out and "Skipped densities: it needs --data" in printed.err
    assert [row["draws"] for row in written["metrics"]] == [100, 1000, 100, 1000]
    assert written["densities"] == []


def test_an_unknown_name_lists_the_known(capsys):
    with pytest.raises(SystemExit):
        command.main(["region"])
    assert "overhead" in capsys.readouterr().err


def test_the_plain_loop_takes_as_many_steps_as_each_route(monkeypatch):
    counted = []

    def count(*works, rounds):
        for work in works:
            own_backbone.CNN.steps = 0
            work()
            counted.append(own_backbone.CNN.steps)
        return [3.0, 2.0]

    monkeypatch.setattr(own_backbone, "seconds", count)
    rows = own_backbone.run(**own_backbone.QUICK)
    assert [(row["route"], row["ratio"]) for row in rows] == [
        (route, 1.5) for route in ("from_method", "regressor", "command")
    ]
    assert counted[::2] == counted[1::2] == [row["steps"] for row in rows]
    assert counted[0] == math.ceil(own_backbone.QUICK["rows"] / own_backbone.BATCH)


def test_a_method_with_a_role_goes_through_every_interface(tmp_path):
    row = interfaces.through_interfaces("propensity_weighted", tmp_path)
    assert set(row) == {"method", "loss_s", "trainer", "regressor", "command"}
    assert json.loads((tmp_path / "propensity_weighted" / "metrics.json").read_text())["n_test"] == 200


def test_a_design_is_measured_against_its_smallest_region():
    covariance = [[1.0, 0.6, -0.3], [0.6, 0.8, 0.2], [-0.3, 0.2, 1.2]]
    ellipsoid = 4 / 3 * math.pi * stats.chi2.ppf(0.9, 3) ** 1.5 * np.linalg.det(covariance) ** 0.5
    assert regions.designed("gaussian", 0).size(np.log(ellipsoid)) == pytest.approx(1, abs=0.02)


def test_a_missing_peer_is_left_out(capsys):
    absent = type("Absent", (), {"package": "a_package_that_is_not_installed"})
    assert list(peers.installed({"absent": absent, "ellipsoid": peers.Ellipsoid})) == ["ellipsoid"]
    assert "Skipped absent" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("peer", "area"), [(peers.Ellipsoid, math.pi * 4.605), (peers.MapieBox, (2 * 1.949) ** 2)]
)
def test_peers_find_the_known_region_of_normal_noise(peer, area):
    x, y, x_new, y_new = np.random.default_rng(0).normal(size=(4, 5000, 2))
    covered, log_volume = peer(x, y, 0).judge(x_new, y_new)
    assert covered.mean() == pytest.approx(0.9, abs=0.03)
    assert np.exp(log_volume.mean()) == pytest.approx(area, rel=0.12)


def test_online_methods_are_compared_on_the_same_series():
    _, forecasts, y = list(drift.simulated(250))[1]
    methods = {name: drift.METHODS[name] for name in ("OnlineConformal", "MAPIE's EnbPI")}
    ours, theirs = drift.compared("level shifts", forecasts, y, methods)
    assert ours["score"] == 1 < theirs["score"] and ours["coverage"] == pytest.approx(0.9, abs=0.03)
    assert drift.interval_score(np.zeros(2), np.ones(2), np.array([0.5, 2])) == pytest.approx(11)
