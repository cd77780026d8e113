"""Files as people save them read like clean ones, or get a message."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from probgen.cli import datafiles

ROWS = np.array([[1.5, 2000.0], [2.5, -30.0], [0.125, 1e-6]])
CLEAN = pd.DataFrame({"a": ROWS[:, 0], "b": ROWS[:, 1], "größe": ["Groß", "None", "Groß"]})


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", **hints):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return datafiles.read(tmp_path / name, datafiles.Hints(**hints)).rows

    return read


@pytest.mark.parametrize(
    "text",
    [
        "a,b,größe\n1.5,2000,Groß\n2.5,-30,None\n0.125,1e-6,Groß\n",
        "\ufeffa,b,größe\r\n1.5,2000,Groß\r\n2.5,-30,None\r\n0.125,1e-6,Groß",
        "a,b,größe\r1.5,2000,Groß\r2.5,-30,None\r0.125,1e-6,Groß".encode("cp1252"),
        "a\tb\tgröße\n1.5\t2,000\tGroß\n2.5\t-30\tNone\n0.125\t1e-6\tGroß\n".encode("utf-16"),
        'sep=;\n"a";"b";"größe"\n1.5;2000;Groß\n2.5;-30;None\n0.125;1e-6;Groß\n',
        "a;b;größe\n1,5;2.000,0;Groß\n2,5;-30;None\n0,125;1e-6;Groß\n",
        'a,b,größe\n"1,5",2 000,Groß\n"2,5",\N{MINUS SIGN}30,None\n"0,125",1e-6,Groß\n',
        "\n a , b ,größe\n1.5 , 2000,Groß \n\n2.5, -30, None\n0.125, 1e-6,GROSS\n,,\n",
        "Sizes in 2024,,\n,,\na,b,größe\n$1.5,2000,Groß\n$2.5,-30,None\n$0.125,1e-6,Groß\n",
        "a,b,größe\n1.5,2000,Groß\n2.5,(30),None\n0.125,1e-6,Groß\n",
        "a,b,größe\n1.5,2000,Groß\n2.5,30-,None\n0.125,1e-6,Groß\n",
        "# a,b,größe\n1.5,2000,Groß\n2.5,-30,None\n0.125,1e-6,Groß\n",
        ",a,b,größe,\n0,1.5,2000,Groß,\n1,2.5,-30,None,\n2,0.125,1e-6,Groß,\n",
    ],
)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(text, read):
    pd.testing.assert_frame_equal(read(text).reset_index(drop=True), CLEAN)


def test_a_sheet_with_a_title_and_a_margin(read, tmp_path):
    with pd.ExcelWriter(tmp_path / "made.xlsx") as writer:
        CLEAN[:1].to_excel(writer, sheet_name="notes")
        CLEAN.to_excel(writer, sheet_name="data", index=False, startrow=2, startcol=1)
        writer.book["data"]["B1"] = "Sizes"
    pd.testing.assert_frame_equal(read((tmp_path / "made.xlsx").read_bytes(), "in.xlsx"), CLEAN)


def test_gaps_codes_and_genotypes_keep_their_meaning(read):
    frame = read("x,zip,type,land\n1,01234,AA,NA\n-,99999,Aa,DE\nn/a,01234,aa,\n4,00001,Aa,DE\n")
    assert frame.x.isna().tolist() == [False, True, True, False]
    assert frame.zip.tolist() == ["01234", "99999", "01234", "00001"]
    assert frame.type.tolist() == ["AA", "Aa", "aa", "Aa"]
    assert frame.land.fillna("").tolist() == ["NA", "DE", "", "DE"]
    assert read("x,sex\n1,NA\n2,M\n").sex.isna().tolist() == [True, False]
    known = read("x,sex\nNA,NA\n2,M\n", labels=frozenset(["NA"]), verbatim=frozenset(["sex"]))
    assert (known.x.isna().tolist(), known.sex.tolist()) == ([True, False], ["NA", "M"])
    assert read("v\n1.1\n1.10\n", verbatim=frozenset("v")).v.tolist() == ["1.1", "1.10"]


def test_a_first_line_of_numbers_is_data_unless_it_counts_the_columns(read):
    text = "\n".join(f"{a},{b}" for a, b in ROWS)
    assert np.array_equal(read(text), ROWS)
    assert np.array_equal(read(text, header=True), ROWS[1:])
    for index in (False, True):
        assert np.array_equal(read(pd.DataFrame(ROWS).to_csv(index=index)), ROWS)
    assert len(read("0,1\n1,1\n0,0\n", header=False)) == 3
    assert len(read("1.5,a\n2,b\n3,a\n")) == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", b"1,2\n3,4,5\n", "line 2 has 3 cells"),
        ("in.csv", b"a,b\n1,2,3\n4,5,6\n", "line 2 has 3 cells, not 2"),
        ("in.csv", b"x\n1,5\n2,5\n", "line 1 has fewer cells"),
        ("in.csv", b"a\tb\n216\t1,185\n108\t810\n", "separate thousands"),
        ("in.csv", b"a;b\n216;1.185\n108;810\n", "separate thousands"),
        ("in.csv", b",2019,2020\n0,1.5,2\n", "--header"),
        ("in.csv", b"land,2019\nDE,1.5\n", "--header"),
        ("in.csv", b"0,1\n1,1\n0,0\n", "--header or --no-header"),
        ("in.csv", b"a,b\nx,1\ny,2\nTotal,3\n", "'Total'"),
        ("in.csv", b"1 2\n3 4\n", "--sep"),
        ("in.csv", b"", "empty"),
        ("in.csv", b"a,b\n", "no rows"),
        ("in.csv", b"PK\3\4\0\0", "not text"),
        ("in.npy", b"\x93NUMPY\x01\x00", "Cannot read"),
        ("in.xlsx", b"PK", "Cannot read"),
        ("in.parquet", b"PAR1", "Cannot read"),
        ("in.xls", b"", "end in .csv"),
    ],
)
def test_a_bad_file_gets_a_message(name, content, message, read):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_an_archive_is_measured_before_it_is_unpacked_and_runs_no_code(tmp_path, monkeypatch):
    path = tmp_path / "in.npz"
    np.savez(path, x=np.array([print], object))
    with pytest.raises(ValueError, match="allow_pickle"):
        datafiles.read(path, datafiles.Hints())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(10_000))
    monkeypatch.setitem(datafiles.MAX_BYTES, ".npz", 1000)
    with pytest.raises(ValueError, match="exceeds the limit"):
        datafiles.read(path, datafiles.Hints())


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_text_that_looks_like_a_formula_stays_text_and_reads_back(suffix, tmp_path):
    labels = ["=1+1", "@x", "-a", "'=b", 'c;=d,"e"', "#REF!"]
    frame, path = pd.DataFrame({"=SUM(A1)": labels, "n": range(-3, 3)}), tmp_path / f"out.{suffix}"
    datafiles.write(path, frame)
    pd.testing.assert_frame_equal(datafiles.read(path, datafiles.Hints()).rows, frame)
    if suffix == "xlsx":
        assert {cell.data_type for cell in openpyxl.load_workbook(path).active["A"]} == {"s"}
    elif suffix != "parquet":
        assert not any(line.lstrip('"')[0] in "=@-" for line in path.read_text().splitlines())
