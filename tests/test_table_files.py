"""Given cells are never touched, every row is counted, and no file is lost."""

import csv
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probgen.cli import datafiles
from probgen.cli.tables import filling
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
