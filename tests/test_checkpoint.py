import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from click.testing import CliRunner

import probgen
from probgen.cli.commands import main
from probgen.storage import files
from probgen.training import checkpoint
from probgen.training.run import Run
from tests.helpers import FAMILIES, fit, mixed_frame, weights


def run(family, steps, folder=None, seed=0, rows=100, **options):
    x = torch.randn(rows, 2, generator=torch.Generator().manual_seed(0))
    model = getattr(probgen, family)((2,), width=8, seed=seed)
    history = fit(model, x, steps=steps, checkpoint=folder, seed=seed, **options)
    return weights(model), history


def test_a_new_process_resumes_to_the_same_weights(tmp_path):
    script = f"from tests.test_checkpoint import run; run('DDPM', 7, {str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert torch.equal(run("DDPM", 20, tmp_path)[0], run("DDPM", 20)[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_resuming_across_checks_keeps_weights_and_history(family, tmp_path):
    for steps in (7, 128, 130, 300):
        resumed, history = run(family, steps, tmp_path)
    unbroken, expected = run(family, 300)
    assert torch.equal(resumed, unbroken)
    assert (history.train_loss, history.validation_loss) == (
        expected.train_loss,
        expected.validation_loss,
    )


def test_a_run_with_no_seed_resumes_too(tmp_path):
    torch.manual_seed(1)
    unbroken, _ = run("VAE", 20, seed=None)
    torch.manual_seed(1)
    run("VAE", 7, tmp_path, seed=None)
    assert torch.equal(run("VAE", 20, tmp_path, seed=None)[0], unbroken)


def test_a_resumed_run_keeps_its_units_however_the_model_was_built(tmp_path):
    x = 50 + torch.randn(100, 2)
    unbroken = fit(probgen.VAE.from_data(2 * x, seed=0), x, steps=20, seed=0)
    fit(probgen.VAE.from_data(2 * x, seed=0), x, steps=7, seed=0, checkpoint=tmp_path)
    resumed = fit(probgen.VAE((2,)), x, steps=20, seed=0, checkpoint=tmp_path)
    assert resumed.validation_loss == unbroken.validation_loss


def test_saving_along_the_way_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)
    monkeypatch.setattr(checkpoint, "MAX_TIME_SHARE", 100)
    assert torch.equal(run("VAE", 20, tmp_path)[0], run("VAE", 20)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"family": "DDPM"}, "differing in: model"),
        ({"rows": 99}, "differing in: data"),
        ({"batch_size": 7}, "differing in: batch_size"),
        ({"seed": 1}, "differing in: seed"),
        ({"steps": 3}, "at step 7, past steps=3"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(change, message, tmp_path):
    run("VAE", 7, tmp_path)
    saved = (tmp_path / "checkpoint.safetensors").read_bytes()
    with pytest.raises(ValueError, match=message):
        run(**{"family": "VAE", "steps": 20, "folder": tmp_path} | change)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved


COMMAND = """
from probgen.training import checkpoint
from probgen.cli.commands import main
checkpoint.SECONDS_BETWEEN, checkpoint.MAX_TIME_SHARE = 0.02, 0.5  # So that kills hit saves too.
main()
"""


def start(folder, out, *more):
    line = ["fit", "in.csv", "--out", out, "--seed", "0", "--device", "cpu", "--quiet", *more]
    return subprocess.Popen([sys.executable, "-c", COMMAND, *line], cwd=folder)


def wait_for_a_save(process, path):
    before = path.stat().st_mtime_ns if path.exists() else None
    while process.poll() is None and (not path.exists() or path.stat().st_mtime_ns == before):
        time.sleep(0.005)


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path):
    mixed_frame()[["change", "carat", "colour"]].to_csv(tmp_path / "in.csv", index=False)
    unbroken, moments = start(tmp_path, "unbroken", "--steps", "400"), random.Random(0)
    line = ("resumed", "--steps", "400", "--checkpoint", "run")
    for _ in range(3):
        process = start(tmp_path, *line)
        wait_for_a_save(process, tmp_path / "run" / "checkpoint.safetensors")
        time.sleep(0.2 * moments.random())
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert start(tmp_path, *line).wait() == unbroken.wait() == 0
    first, second = (files.read(tmp_path / name, "model") for name in ("resumed", "unbroken"))
    assert files.digest(str(first[0]), first[1]) == files.digest(str(second[0]), second[1])
    assert not list((tmp_path / "run").glob("*.partial"))


def test_ctrl_c_keeps_the_best_model_so_far_and_the_earlier_file(tmp_path, monkeypatch):
    take = Run.take

    def interrupted(run, step):
        if run.history.steps == 140:
            raise KeyboardInterrupt
        take(run, step)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Run, "take", interrupted)
    mixed_frame()[["carat"]].to_csv("in.csv", index=False)
    for name in ("model", "model.interrupted"):
        assert CliRunner().invoke(main, "fit in.csv --out model --model vae").exit_code == 1
        history = probgen.load(name).history
        assert history.checked_at[-1] == 140
        assert history.best_loss <= history.gaussian_loss
