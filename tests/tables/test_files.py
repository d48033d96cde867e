import csv
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchregress._utils.errors import InputError
from torchregress.data.streaming import read_rows, read_whole
from torchregress.tables import Encoder, Layout, Roles, read_batches, read_table, write_batches
from torchregress.tables.columns import as_numbers
from torchregress.tables.files import locate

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
    "Markdown": f"```csv\n{CLEAN}```\n",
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
        ("id;x;y\n1;950;1\n2;1.250;2\n", "'x' is ambiguous"),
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


TABLE = pd.DataFrame(
    {"x": [1.25, -2.125, 30.0, 1000.5], "town": ["Oslo", "Bern", "Oslo", "Rome"], "y": [3, 4, 5, 6]}
)
ROWS = "1.25 Oslo 3\n-2.125 Bern 4\n30.0 Oslo 5\n1000.5 Rome 6\n"


def numbered(rows, labels, separator=" "):
    return "".join(f"{label}{separator}{row}\n" for label, row in zip(labels, rows.splitlines(), strict=True))


COMMAS = ROWS.replace(" ", ",")
LAYOUTS = {
    "spaces": "x town y\n" + ROWS,
    "spaces and decimal commas": "x town y\n" + ROWS.replace(".", ","),
    "spaces and quotes": '"x" "town" "y"\n' + ROWS.replace("Oslo", '"Oslo"'),
    "aligned": TABLE.to_string(index=False),
    "aligned with an index": TABLE.to_string(),
    "aligned under #": "# " + TABLE.to_string(index=False) + "\n\n",
    "aligned with tabs too": "#x  town y\n" + ROWS.replace(" O", " \tO"),
    "remarks": "# made by me\n# version 2, draft\n# x town y\n# [m] - [s]\n# -- -- --\n"
    + ROWS
    + "# the very end\n",
    "remarks over a plain header": "# made by me\nx town y\n"
    + ROWS.replace("30.0", "#9.5 Oslo 1 skipped\n30.0"),
    "commas under #": "# x,town,y\n" + COMMAS,
    "commas under remarks": "# Oslo, Bern, Rome\nx,town,y\n" + COMMAS + "# end\n",
    "tabs under #": "#\tx\ttown\ty\n" + ROWS.replace(" ", "\t"),
    "a column called #": "#,x,town,y\n" + numbered(COMMAS, "1234", ","),
    "ids with #": "id,x,town,y\n" + numbered(COMMAS, ["#1", "#2", "3", "#N/A"], ","),
    "R's write.table": '"x" "town" "y"\n' + numbered(ROWS, ['"1"', '"2"', '"3"', '"4"']),
    "R's sampled rows": '"id","x","town","y"\n'
    + numbered(numbered(COMMAS, "5678", ","), ['"9"', '"2"', '"7"', '"4"'], ","),
    "R's row names": "x,town,y\n" + numbered(COMMAS, "abcd", ","),
    "R's write.csv": '"","x","town","y"\n' + numbered(COMMAS, "1234", ","),
}


def assert_table(path, layout=None):
    rows = read_whole(path, Roles(target="y", features=["x", "town"]), layout)
    assert rows.features.to_numpy().tolist() == TABLE[["x", "town"]].to_numpy().tolist()
    assert rows.y[:, 0].tolist() == TABLE.y.tolist()
    return rows


@pytest.mark.parametrize("form", LAYOUTS)
def test_layouts_give_the_same_table(save, form):
    assert_table(save(LAYOUTS[form]))


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "zip", "tar.gz", "CSV.GZ"])
def test_compressed_files_are_read_and_damaged_ones_named(tmp_path, suffix):
    TABLE.to_csv(path := tmp_path / f"table.{suffix}", index=False, sep=";", decimal=",")
    assert_table(path)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match=r"Cannot (unpack|read)"):
        read_table(path)


def test_an_empty_cell_between_single_spaces_shifts_nothing(tmp_path):
    table = pd.DataFrame(
        {"a": [np.nan, 1, 2], "b": [3, np.nan, 4], "c": [5, 6, np.nan], "d": ["New York", "x", "y"]}
    )
    table.to_csv(path := tmp_path / "table.txt", index=False, sep=" ")
    pd.testing.assert_frame_equal(read_table(path), table)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("x:town:y\n" + ROWS.replace(" ", ":"), {"separator": ":"}),
        ("x¦town¦y\n" + ROWS.replace(" ", "¦"), {"separator": "¦"}),
        (COMMAS, {"header": "[x,town,y]"}),
        (ROWS, {"header": ["x", "town", "y"]}),
        ("x,town,y\n" + COMMAS, {"header": ["x", "town", "y"]}),
        ("size,place,price\n\nx,town,y\n" + COMMAS, {"header": "3"}),
        ("notes\n" * 300 + "x;town;y\n" + ROWS.replace(" ", ";"), {"header": 301}),
    ],
)
def test_settings_settle_the_rest(save, text, settings):
    assert_table(save(text), Layout(**settings))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_an_encoding_is_asked_for_and_used(tmp_path, encoding):
    (path := tmp_path / "table.txt").write_text("größe\ty\nä\t1\n", encoding)
    with pytest.raises(InputError, match=r"dataset\.encoding"):
        read_table(path)
    assert read_table(path, layout=Layout(encoding=encoding)).to_dict("list") == {"größe": ["ä"], "y": [1]}


def test_numbers_can_be_names_and_no_names_are_needed(save):
    assert read_whole(save("land,2020,2021\nPeru,5,6\nChad,7,8\n"), Roles(target=2021)).y.tolist() == [
        [6],
        [8],
    ]
    assert read_whole(save("0,1\n5,6\n7,8\n"), Roles(target=1)).y.tolist() == [[6], [8]]
    assert read_whole(save("0,1\n5,6\n"), Roles(target="x1"), Layout(header=False)).y.tolist() == [[1], [6]]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (COMMAS, {}, "no header"),
        (ROWS, {}, "no header"),
        ("1,1,0\n2,1,1\n", {}, "no header"),
        ("x,y\n1,5,3\n1,25,4\n2,5,4\n", {}, "more cells"),
        ("id,y\nA,1,5\nB,2,5\nC,3,5\n", {}, "more cells"),
        ("town,y\nOslo,1,5\n", {}, "more cells"),
        ("town,y\nOslo,1,5\nBern,-2,25\nRome,3,0\n", {}, "more cells"),
        ("x,y\n1,5,3\n2,25,4\n7,5,4\n", {}, "more cells"),
        ("town,x,y\nOslo,1,5,3\nBern,2.5,4,5\nRome,1,250.75,4\n", {}, "more cells"),
        ('"town","y"\n"Oslo",1,5\n"Bern",2,5\n"Rome",3,5\n', {}, "more cells"),
        ("x  town  y\n" + ROWS.replace("Bern", "    "), {}, "Row 2 .* 2 cells"),
        ("x  town  y\n" + ROWS.replace("Bern", "New York"), {}, "Row 2 .* 4 cells"),
        ('x\tnote\ty\n1\t"big\t2\n2\tsmall\t3\n3\t5"\t4\n4\tok\t5\n', {}, "row 1 .* 'note' .* 3 rows one"),
        ("x,y\n1,0.5\n2,<0.006\n", {}, r"'<0.006' in row 2.*dataset\.lower and dataset\.upper"),
        (CLEAN, {"sheet": "one"}, "no sheet to set"),
        (CLEAN, {"header": 0}, "from 1"),
        (CLEAN, {"header": 99}, "past the end"),
        (CLEAN, {"separator": "::"}, "one character"),
        (CLEAN, {"encoding": "ansi-ish"}, "Unknown encoding"),
    ],
)
def test_faults_of_layout_are_named(save, text, settings, message):
    with pytest.raises(InputError, match=message):
        read_whole(save(text), Roles(target="y"), Layout(**settings))


@pytest.mark.parametrize(
    "text", ['"x","y"\n"1",7,3\n"2",8,4\n"3",9,5\n', '"x","n","y"\n"a",0.5,1,3\n"b",2,1,4\n"c",9,1,5\n']
)
def test_whole_numbers_after_quoted_row_names_are_not_cut_decimals(save, text):
    assert read_whole(save(text), Roles(target="y")).y[:, 0].tolist() == [3, 4, 5]


def test_only_parquet_takes_a_limit_on_the_rows_in_memory(save, tmp_path):
    for path in (save(CLEAN), workbook(tmp_path / "book.xlsx", data=CELLS)):
        with pytest.raises(InputError, match=r"rows_in_memory has no effect.*Parquet"):
            read_rows(path, Roles(target="y"), limit=2)


def test_quoted_prose_and_the_spaces_of_ids_are_kept(save):
    table = read_table(save('id,y,address\n  7,1,"1 Main St\nOslo, Viken, Norway"\n8 ,2,x\n'), text=["id"])
    assert table.to_numpy().tolist() == [["  7", 1, "1 Main St\nOslo, Viken, Norway"], ["8 ", 2, "x"]]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5))
def test_durations_survive(tmp_path_factory, milliseconds):
    spans, path = pd.to_timedelta(milliseconds, "ms"), tmp_path_factory.mktemp("durations") / "o.csv"
    pd.DataFrame({"pandas": spans, "python": [str(span.to_pytimedelta()) for span in spans]}).to_csv(
        path, index=False
    )
    table = read_table(path)
    assert table["pandas"].tolist() == table["python"].tolist() == spans.tolist()


def test_durations_are_seconds(save):
    rows = read_whole(save("lap,y\n26:00:01,PT1H30M\n-0:00:02.5,2 days\n"), Roles(target="y"))
    assert as_numbers(rows.features["lap"]).tolist() == [93601, -2.5]
    assert rows.y.tolist() == [[5400], [172800]] and "seconds" in rows.notes[-1]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


CELLS = [list(TABLE), *TABLE.to_numpy().tolist()]
BOOKS = {
    "plain": {"data": CELLS},
    "title and margins": {"data": [["Sales"], [], *([None, *row] for row in CELLS), []]},
    "numbers as text": {"data": [[str(cell).replace(".", ",") for cell in row] for row in CELLS]},
    "some numbers as text": {"data": [*CELLS[:2], ["-2.125", "Bern", " 4"], *CELLS[3:]]},
    "later sheet": {"empty": [], "notes": [["Read me"], ["first"]], "data": CELLS},
}


@pytest.mark.parametrize("form", BOOKS)
def test_workbooks_give_the_same_table(tmp_path, form):
    assert_table(workbook(tmp_path / "book.xlsx", **BOOKS[form]))


def test_a_sheet_is_chosen_and_named(tmp_path):
    path = workbook(tmp_path / "book.xlsx", Old=CELLS[:2], New=[[], *CELLS])
    assert "'Old', one of 2" in read_whole(path, Roles(target="y")).notes[0]
    for layout in (Layout(sheet="new"), Layout(sheet=2, header=2)):
        assert_table(path, layout)
    for remembered, chosen in [("New", "New"), ("Gone", "Old")]:
        assert locate(path, ["x"], Layout(), Layout(sheet=remembered))[0].sheet == chosen
    with pytest.raises(InputError, match=r"Unknown sheet 'Neu'.*New, Old"):
        read_table(path, layout=Layout(sheet="Neu"))
    path.write_text("x,y\n1,2\n")
    with pytest.raises(InputError, match="as a workbook"):
        read_table(path)


def test_a_sheets_own_values_are_never_respelled(tmp_path):
    day, span = datetime(2024, 2, 1), timedelta(hours=26)
    rows = [["id", "x", "german", "day", "span", "ok"], [7, 1.234, "1,5", day, span, True]]
    rows.append([1.234, "n/a", "1.200", day + span, span / 26, False])
    table = read_table(workbook(tmp_path / "book.xlsx", data=rows), text=["id"])
    assert table.iloc[0].tolist() == ["7", 1.234, 1.5, day, span, "True"]
    assert table.drop(columns="x").iloc[1].tolist() == ["1.234", 1200, day + span, span / 26, "False"]
    with pytest.raises(InputError, match="mixes two spellings"):
        read_table(workbook(tmp_path / "book.xlsx", data=[["x"], [1.234], ["1,5"]]))


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!", "#VALUE!"])
def test_a_formulas_error_is_refused_as_in_text(tmp_path, error):
    path = workbook(tmp_path / "book.xlsx", data=[*CELLS, [error, "Oslo", 7]])
    assert openpyxl.load_workbook(path).active["A6"].data_type == "e"
    with pytest.raises(InputError, match=f"'x' has '{error}' in row 5"):
        Encoder.fit(read_table(path))


def test_a_lookup_that_found_nothing_is_missing(tmp_path):
    table = read_table(workbook(tmp_path / "book.xlsx", data=[*CELLS, ["#N/A", "Oslo", 7]]))
    np.testing.assert_array_equal(table["x"], [*TABLE.x, np.nan])


def test_a_partitioned_folder_is_one_table(tmp_path):
    table = TABLE.assign(shop=["007", "a/b", None, "007"], year=[2020, 2021, 2020, 2021])
    table.to_parquet(path := tmp_path / "sales", partition_cols=["year", "shop"])
    (path / "_SUCCESS").touch()
    pd.testing.assert_frame_equal(
        read_table(path).sort_values("y", ignore_index=True)[list(table)], table, check_dtype=False
    )
    pd.DataFrame({"y": [7.5], "extra": [1.0]}).to_parquet(path / "year=2021" / "late.parquet")
    assert read_table(path).query("extra == 1")[["y", "year"]].to_numpy().tolist() == [[7.5, 2021]]
    (path / "notes.txt").write_text("not a table")
    with pytest.raises(InputError, match=r"notes\.txt is not a Parquet file"):
        read_table(path)


PARQUET_IDS = {
    "decimal": (
        pa.array([Decimal(9), Decimal(10**37 + 1), None], pa.decimal128(38, 0)),
        ["9", str(10**37 + 1)],
    ),
    "uuid": (
        pa.array([UUID(int=255).bytes, UUID(int=1).bytes, None], pa.uuid()),
        [str(UUID(int=n)) for n in (255, 1)],
    ),
    "binary": (pa.array([b"abc", b"\xff\x00", None]), ["abc", "ff00"]),
    "fixed": (pa.array([b"ab", b"\xff\x00", None], pa.binary(2)), ["ab", "ff00"]),
    "date": (pa.array([date(2020, 10, 6), date(9999, 12, 31), None]), ["2020-10-06", "9999-12-31"]),
    "int32": (pa.array([1, 2**31 - 1, None], pa.int32()), ["1", "2147483647"]),
    "time": (pa.array([time(1, 2, 3), time(4), None], pa.time32("ms")), ["01:02:03.000", "04:00:00.000"]),
}


@pytest.mark.parametrize("kind", PARQUET_IDS)
@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_parquet_ids_keep_their_types(tmp_path, kind, order):
    ids, written = PARQUET_IDS[kind]
    source = pa.table({"id": ids.take(order), "y": [1.0, 2.0, 3.0]})
    pq.write_table(source, path := tmp_path / "in.parquet")
    for name in ("out.parquet", "out.csv"):
        write_batches(tmp_path / name, read_batches(path, 1, text=["id"]))
    assert pq.read_table(tmp_path / "out.parquet").equals(source)
    assert len(pd.read_parquet(tmp_path / "out.parquet")) == 3
    assert read_table(tmp_path / "out.csv", text=["id"])["id"].tolist() == [[*written, ""][i] for i in order]


def test_parquet_features_of_any_type_are_used(tmp_path):
    columns = {
        "blob": [b"\xff", b"a"] * 4,
        "uuid": pa.array([UUID(int=1).bytes, UUID(int=2).bytes] * 4, pa.uuid()),
        "vector": [[i, -i / 2] for i in range(7)] + [None],
        "place": [{"north": i / 2, "road": {"kind": "ab"[i % 2]}} for i in range(8)],
        "opens": [time(i, 30) for i in range(8)],
        "price": [Decimal(i) + Decimal("0.125") for i in range(8)],
        "tags": [[1] * i for i in range(8)],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "in.parquet")
    table = read_table(path)
    encoder = Encoder.fit(table)
    assert encoder.numbers == ["vector[0]", "vector[1]", "place.north", "opens", "price"]
    assert (
        list(encoder.categories) == ["blob", "uuid", "place.road.kind"]
        and "lists" in encoder.readings["tags"]
    )
    assert table.loc[3, ["vector[1]", "place.north", "price"]].tolist() == [-1.5, 1.5, 3.125]
    assert encoder.scaler.fill[3] == 4 * 3600


def test_a_parquet_index_is_a_column_but_an_unnamed_one_no_feature(tmp_path):
    TABLE.set_axis(pd.RangeIndex(10, 18, 2, name="row")).to_parquet(path := tmp_path / "in.parquet")
    assert pd.concat(read_batches(path, 3, text=["row"]))["row"].tolist() == [10, 12, 14, 16]
    TABLE.set_axis(pd.MultiIndex.from_product([[1, 2], [3, 4]])).to_parquet(path)
    assert list(read_whole(path, Roles(target="y")).features) == ["x", "town"]
