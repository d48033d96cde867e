import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["cnn_callbacks", "bounded_intervals"])
def test_example_covers(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    assert float(re.search(r"coverage ([\d.]+)", capsys.readouterr().out)[1]) == pytest.approx(0.9, abs=0.03)
