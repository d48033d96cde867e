"""The benchmarks' command, and the peers' geometry. No time is judged here."""

import json
import math

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import peers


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
