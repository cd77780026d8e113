import subprocess
import sys

import pytest
import torch

import probgen
from probgen.algorithms.training import checkpoint
from tests.helpers import FAMILIES, fit, weights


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
    monkeypatch.setattr(checkpoint, "MOST_TIME_SHARE", 100)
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
