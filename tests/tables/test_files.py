import csv
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchregress.errors import InputError
from torchregress.tables import Encoder, Roles, read_batches, read_table, write_batches

CLEAN = """id,home town,x,day,y
007,Oslo,1.25,2024-01-02,3.5
008,Bérgen,-2.125,2024-03-25,4.5
009,Oslo,,2023-12-11,1250.25
010,New York,1000.5,2024-02-03,1.5
"""
DAY = r"(\d{4})-(\d\d)-(\d\d)"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1000", "1.000").replace("1250", "1.250"),
    "thousands commas": CLEAN.replace("1000.5", '"$1,000.50"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "some trailing separators": CLEAN.replace("5\n", "5,\n", 2),
    "title": "Sales, by town\n\n" + CLEAN,
    "padded title": "Sales, by town;;;;\n;;;;\n" + EUROPEAN,
    "case": CLEAN.upper(),
    "spaces": CLEAN.replace(",", " , "),
    "day first": re.sub(DAY, r"\3/\2/\1", CLEAN),
    "month first": re.sub(DAY, r"\2/\3/\1 12:00 AM", CLEAN),
    "dotted": re.sub(DAY, r"\3.\2.\1", CLEAN),
    "month names": CLEAN.replace("2024-01-02", "2 Jan 2024").replace("2024-03-25", '"March 25, 2024"'),
    "NA": CLEAN.replace(",,", ",NA,"),
    "n/a": CLEAN.replace(",,", ",n/a,"),
}
ROLES = Roles(target="y", id="id")


@pytest.fixture
def save(tmp_path):
    def save(text):
        (tmp_path / "table [1].csv").write_bytes(text.encode())
        return tmp_path / "table [1].csv"

    return save


@pytest.mark.parametrize("form", FORMS)
def test_forms_train_and_predict_like_the_clean_file(save, form):
    clean = ROLES.read(save(CLEAN))
    encoder, path = Encoder.fit(clean.features), save(FORMS[form])
    expected, messy = encoder.transform(clean.features), ROLES.read(path)
    assert messy.y[:, 0].tolist() == [3.5, 4.5, 1250.25, 1.5]
    assert messy.ids["id"].str.strip().tolist() == ["007", "008", "009", "010"]
    np.testing.assert_array_equal(Encoder.fit(messy.features).transform(messy.features), expected)
    np.testing.assert_array_equal(np.vstack([encoder.transform(b) for b in read_batches(path, 1)]), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-2.125", "about 2"), "'x' has 'about 2' in row 2"),
        (CLEAN.replace("4.5", "inf"), "'y' has 'inf' in row 2"),
        (re.sub(DAY, r"\2/01/\1", CLEAN), "'day' is ambiguous"),
        ("id;x;y\n1;1,234;1\n2;2,500;2\n", "'x' is ambiguous"),
        ("id;x;y\n1;1,25;1\n2;2.5;2\n", "'x' mixes two spellings"),
        ("id,x,y\n" + "".join(f"{i},{i} kg,1\n" for i in range(40)), "'x' has '0 kg'"),
        (CLEAN + "Total,,3,,9\n", "row of totals"),
        (CLEAN.replace("1.25", "1,25"), "Row 1 .* more cells"),
        (CLEAN.replace("day", "x"), "named 'x'"),
        ("id,x,y\n", "no rows"),
        ("", "no table"),
    ],
)
def test_faults_are_named(save, text, message):
    with pytest.raises(InputError, match=message):
        Encoder.fit(ROLES.read(save(text)).features)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_ids_survive(tmp_path, suffix):
    ids = {"big": pd.array([2**63 - 1, None, -5]), "text": ["007", 'a"b,c', "NA"]}
    write_batches(path := tmp_path / f"ids.{suffix}", [pd.DataFrame(ids)] * 2)
    table = read_table(path, text=["big", "text"])
    assert table["text"].tolist() == ids["text"] * 2
    assert table["big"].astype(str)[[0, 2]].tolist() == ["9223372036854775807", "-5"]


def test_formulas_stay_text(tmp_path):
    write_batches(tmp_path / "o.csv", [pd.DataFrame({"=a": ["=1+1", "@b", "-5", "-1+c", "${a}"]})])
    with (tmp_path / "o.csv").open() as file:
        assert [row[0] for row in csv.reader(file)] == ["'=a", "'=1+1", "'@b", "-5", "'-1+c", "${a}"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=20))
def test_floats_survive(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("floats") / "o.csv"
    write_batches(path, [pd.DataFrame({"x": [0.5, *values]})])
    assert read_table(path)["x"].tolist() == [0.5, *values]
