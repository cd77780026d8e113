"""Given cells are never touched, every row is counted, and no file is lost."""

import csv
import json
import re
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probgen.cli import datafiles
from probgen.cli.tables import filling
from probgen.data.table import Table
from tests.test_cli import run

ROW = st.tuples(
    st.sampled_from(["01003", "12001", ""]),
    st.sampled_from(["1,50", "-2,25", ""]),
    st.sampled_from(["15%", "7%", ""]),
    st.sampled_from(["Oak", "oak", 'a;"b"']),
)


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(st.lists(ROW, max_size=6), st.integers(1, 3))
def test_only_gaps_change_and_the_result_reads_back(tmp_path_factory, more, draws):
    path, first = tmp_path_factory.mktemp("files") / "in.csv", ("06037", "3,10", "5%", "Elm")
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(["abcd", first, *more])
    rows, _, source = datafiles.read(path, datafiles.Hints())
    completions = [rows.fillna(rows.iloc[0])] * draws
    datafiles.write(path, filling.completed(source, rows, completions, "text"), like=source)
    written = list(csv.reader(path.read_text().splitlines(), delimiter=";"))[1:]
    expected = [[cell or first[j] for j, cell in enumerate(row)] for row in [first, *more]]
    assert [row[-4:] for row in written] == expected * draws
    assert datafiles.read(path, datafiles.Hints()).rows.notna().sum().min() == len(written)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\nx,1\n"y,2\nz,3\n"w,4\n', "line 3 opens a quote"),
        ("a;b\n" + "x;1\n" * 599 + "y;1,250\n", "line 601 .*--decimal"),
        ("a;b\n1,5;48.114\n", "line 2 .*--decimal"),
        ("a,b\nx,$5\ny,$6\nz,€5\n", "line 4 .*unit"),
        ("a,b\n1,2\na,b\n3,4\n", "line 3 repeats"),
        ("a,b\n1,2\n3", "line 3 has 1 cell"),
        ("a,b\nx,2\nAverage,2\n", "line 3 holds 'Average'"),
    ],
    ids=range(7),
)
def test_doubt_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        datafiles.read(tmp_path / "in.csv", datafiles.Hints())


def test_parquet_keeps_its_schema_and_outputs_need_force(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = pd.array([None, *range(2**60, 2**60 + 29)])
    price = [None, *(Decimal(i * i) / 100 for i in range(29))]
    frame = pd.DataFrame({"id": ids, "tags": [[1]] * 30, "price": price}, [*"abc"] * 10)
    pq.write_table(before := pa.Table.from_pandas(frame), "in.parquet")
    run("fit in.parquet --out m --model vae --steps 1 --type id=ignore --type tags=ignore")
    run("impute m in.parquet --out out.parquet")
    after = pq.read_table("out.parquet")
    assert after.schema.equals(pq.read_schema("in.parquet"), check_metadata=True)
    assert after[1:].to_pylist() == before[1:].to_pylist()
    assert after["price"].null_count == 0
    assert "--force" in run("score m in.parquet --out out.parquet", code=1)
    assert "also an input" in run("score m in.parquet --out in.parquet --force", code=1)
    run("score m in.parquet --out out.parquet --force")
    assert pq.read_table("out.parquet")["id"].equals(before["id"])


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **hints):
        (tmp_path / "in.csv").write_bytes(text.encode(encoding))
        hints |= {"encoding": encoding} if encoding != "utf-8" else {}
        return datafiles.read(tmp_path / "in.csv", datafiles.Hints(**hints)).rows

    return read


def test_options_settle_what_is_in_doubt(read):
    assert read("a:b\n1:2\n", sep=":").to_numpy().tolist() == [[1, 2]]
    assert read("sep=:\na:b\n1:2\n").to_numpy().tolist() == [[1, 2]]
    assert list(read("made by,me\na,b\n1,2\n", skip=1)) == ["a", "b"]
    assert read("a,b\nŁódź,2\n", "cp1250").a.item() == "Łódź"
    assert read("a,b\n-99,2\n3,?!\n", na=["-99", "?!"]).isna().to_numpy().tolist() == [
        [True, False],
        [False, True],
    ]


def test_a_column_is_read_by_all_its_rows(read):
    assert read("a,b\n" + "12001,1\n" * 600 + "02134,1\n").a.iloc[[0, -1]].tolist() == [
        "12001",
        "02134",
    ]
    assert read("a,b\n0.2,1\n15%,1\n").a.tolist() == [0.2, 0.15]
    assert read("a\n1\n\n3\n").a.isna().tolist() == [False, True, False]
    assert len(read(f"a,b\n{'x' * 200_000},1\ny,2\n").a[0]) == 200_000


def test_a_frame_of_text_is_read_as_a_file_is(read):
    text = [f"${i},250.5" for i in range(1, 21)]
    frame, lines = pd.DataFrame({"a": text}), "".join(f"{cell};1\n" for cell in text)
    numbers = Table.infer(frame).numbers(frame, "x")[:, 0].tolist()
    assert numbers == read("a;b\n" + lines).a.tolist() == [1000 * i + 250.5 for i in range(1, 21)]


@pytest.mark.parametrize("form", ["%Y%m%d", "%m/%d/%Y %I:%M %p", "%Y-%m-%d %H:%M:%S UTC"])
def test_dates_are_dates_however_they_are_written(form, read):
    days = pd.Series(pd.date_range("2023-01-01", periods=40, freq="3D"))
    frame = read("a,b\n" + "".join(f"{day:{form}},1\n" for day in days))
    table = Table.infer(frame)
    back = pd.to_datetime(table.frame(table.numbers(frame, "x")).a.astype(str), utc=True)
    assert (table.columns[0].kind, back.dt.date.tolist()) == ("date", days.dt.date.tolist())


def test_a_year_of_two_digits_that_would_lie_ahead_is_a_doubt(read):
    with pytest.raises(ValueError, match="date:"):
        Table.infer(read("a,b\n" + "".join(f"{d}/05/62,1\n" for d in range(13, 29))))


def sheet_of(path, rows, merged=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    if merged:
        book.active.merge_cells(merged)
    book.save(path)
    return datafiles.read(path, datafiles.Hints())


def test_a_sheets_merged_cells_formulas_and_errors(tmp_path):
    path, rows = tmp_path / "in.xlsx", [["a", "b"], ["x", 1], [None, "#DIV/0!"], ["y", 3]]
    found = sheet_of(path, rows, "A2:A3")
    assert (found.rows.a.tolist(), found.rows.b.isna().sum()) == (["x", "x", "y"], 1)
    assert "#DIV/0!" in found.notes[-1]
    with pytest.raises(ValueError, match="B2 has not been computed"):
        sheet_of(path, [["a", "b"], ["x", "=1+1"]])


SHEET_ROW = st.tuples(
    st.none() | st.floats(-1e9, 1e9) | st.integers(-99, 99),
    st.sampled_from([None, "01003", "12001"]),
    st.sampled_from([None, datetime(2020, 2, 29), datetime(1999, 1, 1, 10, 50)]),
    st.sampled_from(["Oak", "oak ", "-a"]),
)


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(st.lists(SHEET_ROW, max_size=6))
def test_only_a_sheets_gaps_change(tmp_path_factory, more):
    path, first = tmp_path_factory.mktemp("files") / "in.xlsx", (0.5, "06037", datetime(2001, 1, 1))
    rows, _, source = sheet_of(path, [[*"abcd"], (*first, "Elm"), *more])
    before = list(openpyxl.load_workbook(path).active.values)
    datafiles.write(
        path, filling.completed(source, rows, [rows.fillna(rows.iloc[0])], "sheet"), like=source
    )
    expected = [tuple(first[j] if v is None else v for j, v in enumerate(row)) for row in before]
    assert list(openpyxl.load_workbook(path).active.values) == expected
    assert datafiles.read(path, datafiles.Hints()).rows.notna().all(axis=None)


ARROW_VALUES = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint8(): st.integers(0, 255),
    pa.float32(): st.floats(allow_nan=False, width=32),
    pa.bool_(): st.booleans(),
    pa.string(): st.text("ab=", min_size=1),
    pa.decimal128(9, 2): st.decimals(-99, 99, places=2),
    pa.date32(): st.dates(date(1900, 1, 1), date(2100, 1, 1)),
    pa.timestamp("us", "UTC"): st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)),
}


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.sampled_from(list(ARROW_VALUES)), st.data())
def test_only_a_parquet_files_gaps_change(tmp_path_factory, kind, data):
    path, values = tmp_path_factory.mktemp("files") / "in.parquet", ARROW_VALUES[kind]
    cells = [data.draw(values), *data.draw(st.lists(st.none() | values, max_size=5))]
    before = pa.table({"a": pa.array(cells, kind), "tags": [[1]] * len(cells)})
    pq.write_table(before, path)
    rows, _, source = datafiles.read(path, datafiles.Hints())
    full = rows.assign(a=rows.a.fillna(rows.a[0]))
    datafiles.write(path, filling.completed(source, rows, [full], "parquet"), like=source)
    after = pq.read_table(path)
    assert after.schema == before.schema
    assert after["a"].equals(before["a"].fill_null(before["a"][0]))


def test_a_parquet_folder_is_one_table(tmp_path):
    pd.DataFrame({"a": range(6), "b": [*"xy"] * 3}).to_parquet(tmp_path / "in", partition_cols="b")
    rows = datafiles.read(tmp_path / "in", datafiles.Hints()).rows.sort_values("a")
    assert (rows.a.tolist(), rows.b.tolist()) == ([*range(6)], [*"xy"] * 3)


def test_too_many_columns_are_refused(read):
    with pytest.raises(ValueError, match="50001 columns"):
        read(("1," * 50_000 + "1\n") * 3)


def test_lists_come_through_whole_and_an_empty_row_has_no_score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids, x = [[2**60 + 1, None, *range(1200)]] * 30, [None, *(i / 10 for i in range(29))]
    pq.write_table(before := pa.table({"ids": ids, "x": pa.array(x, pa.float32())}), "in.parquet")
    run("fit in.parquet --out m --model mixture --type ids=ignore")
    run("impute m in.parquet --out out.csv")
    assert [*map(json.loads, pd.read_csv("out.csv").ids)] == ids
    run("impute m in.parquet --out out.xlsx")
    assert pd.read_excel("out.xlsx").x[1:].tolist() == x[1:]
    printed = run("score m in.parquet --out scores.parquet")
    assert pq.read_table("scores.parquet")["ids"].to_pylist() == before["ids"].to_pylist()
    scores = pd.read_parquet("scores.parquet").log_likelihood
    assert scores.isna().tolist() == [True] + [False] * 29
    assert float(re.search(r"(\S+) nats", printed)[1]) == pytest.approx(scores.mean(), abs=1e-4)


def test_a_doubtful_date_is_refused_with_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("day,x\n01/01/2020,1\n\n02/03/2020,2\n")
    assert re.search("Line 4 of in.csv: .*date:%", run("fit in.csv --out m", code=1))


def test_a_sheet_that_is_too_wide_is_refused_both_ways(tmp_path):
    with pytest.raises(ValueError, match="16384 columns"):
        datafiles.write(tmp_path / "out.xlsx", pd.DataFrame([range(16_385)]))
    with pytest.raises(ValueError, match="a sheet holds 16384"):
        sheet_of(tmp_path / "in.xlsx", [range(16_385)] * 2)


def test_a_sheets_padded_codes_read_as_they_are_shown_and_go_back_as_they_were(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "in.xlsx"
    for row in (["zip", "x"], [123, 1], [12001, 2]):
        book.active.append(row)
    for cell in book.active["A"]:
        cell.number_format = "00000"
    book.save(path)
    rows, _, source = datafiles.read(path, datafiles.Hints())
    assert rows.zip.tolist() == ["00123", "12001"]
    datafiles.write(path, filling.completed(source, rows, [rows], "sheet"), like=source)
    cell = openpyxl.load_workbook(path).active["A2"]
    assert (cell.value, cell.number_format) == (123, "00000")
