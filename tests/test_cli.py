import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import probgen
from probgen.cli import datafiles
from probgen.cli.commands import main

ROWS = np.array([[1.5, 20.0], [2.5, -30.0], [0.125, 1e-6]])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = np.random.default_rng(0).normal([1.7e9, 5], [1, 1e-3], (60, 2))
    pd.DataFrame(table, columns=["=1+1", "b"]).to_csv("data.csv", index=False)
    np.save("data.npy", table)


def read(path, header, decimal=None):
    return datafiles.read(path, header, decimal).rows


def run(line, code=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.mark.parametrize("family", ["ddpm", "vae", "hvae"])
@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_the_commands_do_what_the_library_does(family, suffix, tmp_path):
    run(f"fit data.{suffix} --out model --model {family} --steps 5 --seed 0 --device cpu")
    model, data = probgen.load("model"), read(tmp_path / f"data.{suffix}", None)
    assert model.family in run("info model")

    run("sample model -n 7 --out drawn.csv --seed 1 --device cpu")
    drawn = read(tmp_path / "drawn.csv", None)
    assert np.array_equal(drawn, np.asarray(model.sample(7, seed=1)))
    run("score model drawn.csv")

    assert "Log-likelihood (" in run(
        f"score model data.{suffix} --out scores.csv --seed 2 --device cpu"
    )
    scores, estimate = pd.read_csv("scores.csv"), model.log_likelihood(data, seed=2)
    assert list(scores) == ["log_likelihood", "stderr"]
    assert pytest.approx(np.stack([estimate.value, estimate.stderr])) == scores.to_numpy().T


def test_a_name_that_looks_like_a_formula_is_written_as_text(tmp_path):
    run("fit data.csv --out model --steps 1")
    run("sample model --out drawn.csv -n 2")
    assert (tmp_path / "drawn.csv").read_text().startswith("'=1+1,b\n")


def test_integer_images_go_in_and_come_out():
    np.save("images.npy", np.random.default_rng(0).integers(4, size=(30, 1, 4, 4)))
    run("fit images.npy --out model --model vae --likelihood discretized --levels 4 --steps 2")
    run("sample model -n 50 --out drawn.npy")
    assert set(np.unique(np.load("drawn.npy"))) <= {0, 1, 2, 3}
    assert "Write a .npy" in run("sample model --out drawn.csv", code=1)


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,20\n2.5,-30\n0.125,1e-6\n",
        "\ufeffa,b\r\n1.5,20\r\n2.5,-30\r\n0.125,1e-6",
        '"a";"b"\n1.5;20\n2.5;-30\n0.125;1e-6\n',
        "a;b\n1,5;20\n2,5;-30\n0,125;1e-6\n",
        "a\tb\n1.5\t20\n2.5\t-30\n0.125\t1e-6\n",
        "\n a , b \n1.5 , 20\n\n2.5, -30\n0.125, 1e-6\n,\n",
        "# a,b\n1.5,20\n2.5,-30\n0.125,1e-6\n",
        ",a,b\n0,1.5,20\n1,2.5,-30\n2,0.125,1e-6\n",
        "a,b,\n1.5,20,\n2.5,-30,\n0.125,1e-6,\n",
    ],
)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(text, tmp_path):
    (tmp_path / "in.csv").write_bytes(text.encode())
    frame = read(tmp_path / "in.csv", None)
    assert list(frame) == ["a", "b"]
    assert np.array_equal(frame, ROWS)


def test_a_first_line_of_numbers_is_data_unless_it_counts_the_columns(tmp_path):
    path = tmp_path / "in.csv"
    np.savetxt(path, ROWS, delimiter=",")
    assert np.array_equal(read(path, None), ROWS)
    assert np.array_equal(read(path, True), ROWS[1:])
    for index in (False, True):
        pd.DataFrame(ROWS).to_csv(path, index=index)
        assert np.array_equal(read(path, None), ROWS)
    path.write_text("0,1\n1,1\n0,0\n")
    with pytest.raises(ValueError, match="--header or --no-header"):
        read(path, None)
    assert len(read(path, False)) == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", b"a,b\n1,2\n3,oops\n", "'oops' in row 1"),
        ("in.csv", b"a,b\n1,2\n3,\n", "NaN"),
        ("in.csv", b"1,2\n3,4,5\n", "not a table"),
        ("in.csv", b"a,b\n1,2,3\n4,5,6\n", "not a table"),
        ("in.csv", b"a,a\n1,2\n", "used twice"),
        ("in.csv", b"a\tb\n216\t1,185\n108\t810\n", "separate thousands"),
        ("in.csv", b"a;b\n216;1.185\n108;810\n", "separate thousands"),
        ("in.csv", b",2019,2020\n0,1.5,2\n", "--header"),
        ("in.csv", b"1 2\n3 4\n", "separated by commas"),
        ("in.csv", b"", "not a table"),
        ("in.csv", b"a,b\n", "not a table"),
        ("in.csv", "größe\n1\n".encode("cp1252"), "UTF-8"),
        ("in.npy", b"\x93NUMPY\x01\x00", "damaged"),
        ("in.xlsx", b"PK", ".csv or a .npy"),
    ],
)
def test_a_bad_file_gets_a_message(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert message in run(f"fit {name} --out model --steps 1", code=1)
    assert not (tmp_path / "model").exists()


def test_other_mistakes_get_a_message_and_lose_nothing(tmp_path):
    before = (tmp_path / "data.csv").read_bytes()
    assert "also an input" in run("fit data.csv --out ./data.csv", code=1)
    assert "folder does not exist" in run("fit data.csv --out nowhere/model", code=1)
    assert "0 or 1" in run("fit data.csv --out m --model vae --likelihood bernoulli", code=1)
    assert "damaged" in run("info data.csv", code=1)
    run("fit data.npy --out model --steps 1")
    np.save("wide.npy", np.ones((4, 3)))
    assert "(N, 2)" in run("score model wide.npy", code=1)
    assert "also an input" in run("score model data.csv --out data.csv", code=1)
    assert (tmp_path / "data.csv").read_bytes() == before


def test_a_model_replaces_only_a_model(tmp_path):
    before = (tmp_path / "data.csv").read_bytes()
    (tmp_path / "notes").write_bytes(before)
    assert "names data" in run("fit data.npy --out data.csv", code=1)
    assert "would be lost" in run("fit data.npy --out notes", code=1)
    assert "needs a folder" in run("fit data.npy --out model --checkpoint notes", code=1)
    assert (tmp_path / "data.csv").read_bytes() == (tmp_path / "notes").read_bytes() == before
    for _ in range(2):
        run("fit data.npy --out model --steps 1")


def test_scores_line_up_with_the_rows_whatever_the_names(tmp_path):
    (tmp_path / "years.csv").write_text("2019;2020\n1,125;2\n;\n3;4,250\n")
    assert read(tmp_path / "years.csv", True, ",").to_numpy().tolist() == [[1.125, 2], [3, 4.25]]
    run("fit years.csv --out model --header --decimal , --steps 1")
    run("score model years.csv --decimal , --out scores.csv")
    assert pd.read_csv("scores.csv").log_likelihood.isna().tolist() == [False, True, False]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "probgen", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-seconds" in result.stdout
    assert "torch" not in result.stderr
