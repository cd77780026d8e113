"""A fit that is told to end, or runs out of disk, loses nothing."""

import errno
import os
import signal

import numpy as np
import pytest
import torch

import probgen
from probgen.training.run import Run
from tests.helpers import fit
from tests.test_cli import run


def test_sigterm_saves_the_best_model_under_a_free_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.random.default_rng(0).normal(size=(100, 2)))
    run("fit x.npy --out m --model vae --steps 1")
    (tmp_path / "m.interrupted").write_text("mine")
    before, check = (tmp_path / "m").read_bytes(), Run.check

    def terminated(self):
        check(self)
        monkeypatch.setattr(Run, "check", check)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Run, "check", terminated)
    run("fit x.npy --out m --model vae --steps 100000", code=1)
    assert probgen.load("m.interrupted-2").trained
    assert (tmp_path / "m").read_bytes() == before
    assert (tmp_path / "m.interrupted").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 4
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_sigterm_interrupts_a_fit_in_a_script():
    x = torch.randn(100, 2)
    with pytest.raises(KeyboardInterrupt):
        fit(probgen.VAE((2,)), x, stop=lambda _: signal.raise_signal(signal.SIGTERM))


def test_a_full_disk_names_the_file_and_does_not_end_a_fit(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    model = probgen.VAE((2,))
    with pytest.warns(UserWarning, match=r"checkpoint\.safetensors: No space"):
        assert fit(model, torch.randn(100, 2), steps=5, checkpoint=tmp_path).steps == 5
    with pytest.raises(OSError, match="mine: No space"):
        model.save(tmp_path / "mine")
    assert not list(tmp_path.glob("*partial"))
