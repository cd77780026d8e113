import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import probgen
from probgen.cli import datafiles
from probgen.cli.commands import main
from tests.helpers import mixed_frame


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = np.random.default_rng(0).normal([1.7e9, 5], [1, 1e-3], (60, 2))
    pd.DataFrame(table, columns=["=1+1", "b"]).to_csv("data.csv", index=False)
    np.save("data.npy", table)


def read(path, header, decimal=None):
    return datafiles.read(path, datafiles.Hints(header, decimal)).rows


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
    assert "End it in .npy" in run("sample model --out drawn.csv", code=1)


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


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_a_mixed_table_goes_through_every_command(suffix, tmp_path):
    datafiles.write(tmp_path / f"in.{suffix}", mixed_frame())
    shown = run(f"fit in.{suffix} --out model --model vae --steps 3 --type visits=categorical")
    for text in (shown, run("info model")):
        assert re.search(r"visits +categorical", text)
        assert re.search(r"mail +left out: an identifier", text)
    run(f"sample model -n 30 --out drawn.{suffix} --seed 0")
    model = probgen.load("model")
    written = model.schema.read(read(tmp_path / f"drawn.{suffix}", None))
    assert torch.allclose(written, model.schema.read(model.sample(30, seed=0)), rtol=1e-14)
    run(f"score model drawn.{suffix} --out scores.{suffix}")
    run(f"impute model in.{suffix} --out filled.{suffix} --draws 2")
    before, after = (read(tmp_path / f"{name}.{suffix}", None) for name in ("in", "filled"))
    assert after.notna().all(axis=None)
    second = after[after.pop(".draw") == 1].reset_index(drop=True)
    pd.testing.assert_frame_equal(second.mask(before.isna()), before, check_dtype=False)
    assert "End it in .csv" in run("sample model --out drawn.npy", code=1)


def test_given_columns_make_a_conditional_model():
    mixed_frame()[["carat", "grade", "visits"]].to_csv("in.csv", index=False)
    run("fit in.csv --out model --given Grade --given visits --model vae --steps 2")
    run("sample model -n 3 --given grade=fair --given visits=2 --out drawn.csv")
    assert pd.read_csv("drawn.csv")[["grade", "visits"]].to_numpy().tolist() == [["fair", 2]] * 3
    run("sample model --given-in in.csv --out drawn.csv --force")
    assert pd.read_csv("drawn.csv").grade.equals(pd.read_csv("in.csv").grade)
    run("score model drawn.csv")
    assert "conditional on" in run("sample model --out x.csv", code=1)
    assert "'best'" in run("sample model --given grade=best --given visits=2 --out x.csv", code=1)
    assert "['size']" in run("fit in.csv --out model --given size", code=1)


def test_a_model_given_only_numbers_samples():
    mixed_frame()[["carat", "visits"]].to_csv("in.csv", index=False)
    run("fit in.csv --out model --given visits --model vae --steps 2")
    run("sample model -n 3 --given visits=2 --out drawn.csv")
    assert pd.read_csv("drawn.csv").visits.tolist() == [2, 2, 2]


def test_a_folder_of_images_goes_in_and_a_grid_or_a_folder_comes_out(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(12, 3, 4, 6), dtype=np.uint8)
    datafiles.write(tmp_path / "in", images)
    (tmp_path / "in" / "._0.png").write_bytes(b"not an image")
    assert np.array_equal(read(tmp_path / "in", None), images)
    run("fit in --out model --model vae --steps 2")
    for out in ("grid.png", "drawn", "drawn.npz"):
        run(f"sample model -n 4 --out {out} --seed 0")
    assert np.array_equal(read(tmp_path / "drawn", None), read(tmp_path / "drawn.npz", None))
    assert Image.open("grid.png").size == (13, 9)
    run("sample model --out drawn", code=1)
    Image.new("RGB", (2, 2)).save("in/odd.png")
    assert "odd.png is 2x2" in run("score model in", code=1)


def test_impute_leaves_all_else_as_it_was_written(tmp_path):
    lines = [",n,day,id,code"]
    lines += [
        f"s{i},{i % 5},{13 + i}/01/2024,{10**18 + i},{['1.10', '+44', 'NA'][i % 3]}"
        for i in range(12)
    ]
    lines += ["s12,,,,5%", ",,,,", "s13,1,20/01/2024,7,-3"]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    run("fit in.csv --out model --model vae --steps 2 --type id=ignore --type code=ignore")
    run("impute model in.csv --out filled.csv")
    filled = (tmp_path / "filled.csv").read_text().splitlines()
    assert re.fullmatch(r"s12,\d+,\d\d/\d\d/\d{4},,5%", filled.pop(13))
    assert filled == lines[:13] + lines[14:]


def test_an_arrays_gaps_are_filled():
    run("fit data.npy --out model --model vae --steps 2")
    np.save("holed.npy", [[np.nan, 5.0]])
    run("impute model holed.npy --out filled.npy --draws 3")
    assert (np.abs(np.load("filled.npy") - [1.7e9, 5]) <= [10, 0]).all()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "probgen", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-seconds" in result.stdout
    assert "torch" not in result.stderr


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_samples_of_any_dtype_are_written_and_score(suffix):
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=3, tz="Europe/Berlin")
    coded = pa.array(rng.choice(["x", "y"], 60)).dictionary_encode()
    frame = {
        "band": pd.cut(rng.normal(size=60), 3),
        "sparse": pd.arrays.SparseArray(rng.normal(size=60)),
        "day": pd.Categorical(days[rng.integers(3, size=60)]),
        "coded": pd.arrays.ArrowExtensionArray(coded),
    }
    probgen.VAE.from_data(pd.DataFrame(frame)).save("model")
    run(f"sample model -n 9 --out drawn.{suffix} --seed 0")
    run(f"score model drawn.{suffix} --out scores.csv --seed 0")
    model = probgen.load("model")
    expected = model.log_likelihood(model.sample(9, seed=0), seed=0).value.numpy()
    assert pd.read_csv("scores.csv").log_likelihood.to_numpy() == pytest.approx(expected)
