"""The manual's snippets run as they are written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra import compose, initialize_config_dir

from examples import two_modes
from torchregress._utils.configs import CONFIGS
from torchregress.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# These need a GPU, a logger, an earlier run or minutes, and are run in small by other tests.
COMPOSED_ONLY = ("suite=", "resume=", "trainer=ddp", "accelerator=gpu", "trainer.logger=")


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh|bash")).replace("\\\n", " ").splitlines()
    lines = [re.sub(r"^(python|torchrun .*) train\.py", "torchregress train", line) for line in lines]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("torchregress ")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_snippets(page, folder):
    namespace = {"__name__": "snippet"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(page, folder):
    rng = np.random.default_rng(0)
    for name in ("houses", "new", "recent", "exams"):
        area = rng.uniform(20, 80, 150)
        target = {"score" if name == "exams" else "price": area + rng.uniform(-9, 9, 150)}
        pd.DataFrame({"id": range(150), "area": area} | target).to_csv(f"{name}.csv", index=False)
    days = pd.DataFrame(
        {"date": pd.date_range("2024-01-01", periods=100).repeat(2), "shop": 100 * ["a", "b"]}
    )
    for name, rows in {"sales": days[:180], "outcomes": days[180:198], "tomorrow": days[198:]}.items():
        rows.assign(sold=rng.normal(50, 5, len(rows))).to_csv(f"{name}.csv", index=False)
    for arguments in commands(page):
        if any(word in " ".join(arguments) for word in COMPOSED_ONLY):
            with initialize_config_dir(str(CONFIGS), version_base="1.3"):
                assert compose("train", arguments[1:])
            continue
        before = set(folder.rglob("*"))
        quick = ["trainer.max_epochs=0", "method.members=1"] * (arguments[0] == "train")
        small = ["dataset.n_test=20"] * (bool(quick) and "dataset=table" not in arguments)
        main(arguments + quick + small)
        assert set(folder.rglob("*")) > before


def test_the_readmes_picture_can_be_drawn(folder):
    areas = two_modes.main("picture.png", rows=1000)
    assert (folder / "picture.png").stat().st_size > 10_000
    assert areas["sls"] < 0.7 * areas["multivariate_gaussian"]
