import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch
from click.testing import CliRunner

import probgen
from probgen import plot
from probgen.cli.commands import main
from tests.helpers import FAMILIES, fit, mixed_frame, small

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("data", ["in.csv", "in.npy"])
def test_the_command_draws_every_kind(family, data, tmp_path):
    rows = mixed_frame(30)[["change", "colour", "day"]].rename(columns={"change": r"$\oops$"})
    rows.to_csv("in.csv", index=False)
    if data == "in.npy":
        np.save(data, rows := np.random.default_rng(0).random((12, 1, 4, 4)))
    model = small(family, rows, width=4)
    fit(model, rows, steps=2)
    model.save("model")
    for kind in ("history", "samples", "bound", "chain" if family == "DDPM" else "latents"):
        result = CliRunner().invoke(main, f"plot {kind} model {data} --out {kind}.png")
        assert result.exit_code == 0, result.output
        assert (tmp_path / f"{kind}.png").read_bytes().startswith(b"\x89PNG")


def test_plots_draw_the_right_numbers_on_the_given_axes_and_write_nothing(tmp_path):
    x = torch.randn(40, 2)
    model = small("VAE", x)
    history, (_, axes) = fit(model, x, steps=2), plt.subplots(1, 3)
    assert (
        plot.history(history, ax=axes[0]).lines[1].get_ydata().tolist() == history.validation_loss
    )
    assert np.allclose(plot.samples(model, x, ax=axes[1]).collections[0].get_offsets(), x)
    bars = [bar.get_height() for bar in plot.bound(model, x, ax=axes[2], seed=0).patches]
    assert sum(bars) == pytest.approx(-model.elbo(x, seed=0).value.mean().item(), rel=1e-5)
    assert len(plt.get_fignums()) == 1
    assert not list(tmp_path.iterdir())


def test_bands_are_the_posteriors_quantiles():
    def model():
        pyro.sample("v", pyro.distributions.Normal(torch.arange(5.0), 1).to_event(1))

    idata = probgen.posterior(model, progress=False)
    median = plot.bands(idata).lines[0].get_ydata()
    assert median == pytest.approx(np.median(idata.posterior["v"], (0, 1)), abs=1e-6)
    idata.to_netcdf("fit.nc")
    assert CliRunner().invoke(main, "plot bands fit.nc --out bands.svg").exit_code == 0
