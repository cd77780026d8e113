"""What only a GPU can show: graphs, repeats, precision and the choice of a device."""

import copy
import logging
import random

import numpy as np
import pyro
import pytest
import torch
from torch import nn

import probgen
from probgen.runtime import graphs
from tests.helpers import FAMILIES, fit, linear_vae, needs_cuda, small, weights
from tests.steps import FITS, SAMPLERS

pytestmark = needs_cuda
CAPTURED = "A step runs as a CUDA graph."


@pytest.fixture
def both_ways(caplog, monkeypatch):
    """Return a call's results with graphs and without, and what was said about the graphs."""

    def run(call):
        found = []
        for most in (graphs.MAX_GRAPHS, 0):
            monkeypatch.setattr(graphs, "MAX_GRAPHS", most)
            random.seed(0)
            np.random.seed(0)
            with caplog.at_level(logging.DEBUG, "probgen"):
                found.append(call())
        return *found, [line for line in caplog.messages if "CUDA graph" in line]

    return run


def trained(model, arguments, steps=40):
    model = copy.deepcopy(model)
    history = fit(model, **arguments, steps=steps, device="cuda", seed=0)
    last = torch.tensor(history.validation_loss[-1], device="cuda")  # The best may be the first.
    return torch.cat([v.double().flatten() for v in (last, *model.state_dict().values())])


@pytest.mark.parametrize("case", FITS)
def test_graphs_train_to_the_very_weights_of_plain_steps(case, both_ways):
    model, arguments = FITS[case]()
    replayed, plain, said = both_ways(lambda: trained(model, arguments))
    assert said == [CAPTURED] * 2
    assert torch.equal(replayed, plain)


@pytest.mark.parametrize("case", SAMPLERS)
def test_graphs_draw_the_very_rows_of_plain_steps(case, both_ways):
    model, sample = SAMPLERS[case]()
    model.to("cuda")
    replayed, plain, said = both_ways(lambda: sample(steps=50))
    assert said == [CAPTURED]
    assert torch.equal(replayed, plain)


class Decoder(nn.Linear):
    """Its output is scaled by whatever `factor(self, z)` gives."""

    def __init__(self, factor):
        super().__init__(2, 3)
        self.factor, self.calls, self.seen = factor, 0, []

    def forward(self, z):
        return super().forward(z) * self.factor(self, z)


def late_switch(decoder, z):
    decoder.calls += 1
    return 1 + (decoder.calls > 20)


def hidden_counter(decoder, z):
    decoder.seen[0][0] += 1
    return 1 + decoder.seen[0][0] / 100


UNCAPTURABLE = {
    "waits for the device": lambda _, z: 1 + (z.mean().item() > 0),
    "waits for the device at": lambda _, z: 1 + z[z > 0].sum() / 1000,
    "keeps state": late_switch,
    "random numbers": lambda *_: 1 + (random.random() < 0.1),
    "draws random": lambda *_: 1 + (np.random.rand() < 0.1),
    "on the host": lambda *_: 1 + (torch.rand(()) < 0.1),
    "replay differs": hidden_counter,
    "capture failed": lambda *_: torch.cuda.synchronize() or 1,
    "has hooks": lambda *_: 1,
}


@pytest.mark.parametrize("reason", UNCAPTURABLE)
def test_a_network_that_a_graph_would_change_trains_without_one(reason, both_ways):
    decoder = Decoder(UNCAPTURABLE[reason])
    decoder.seen.append([0])
    if reason == "has hooks":
        decoder.register_forward_hook(lambda *_: None)
    model, x = probgen.VAE((3,), 2, decoder=decoder), torch.randn(200, 3)
    tried, plain, said = both_ways(lambda: trained(model, {"data": x}))
    assert reason in said[0]
    assert said[1:] == [CAPTURED]  # The update's.
    if reason != "replay differs":  # Which the capture's own call has moved on by one.
        assert torch.equal(tried, plain)
    torch.cuda.empty_cache()
    assert torch.rand(5, device="cuda").unique().numel() == 5


def test_graphs_give_their_memory_back():
    model, arguments = FITS["DDPM of images"]()
    used = []
    for _ in range(3):
        trained(model, arguments, steps=5)
        torch.cuda.empty_cache()
        used.append(torch.cuda.memory_reserved())
    assert used[1] == used[2]


def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path):
    model, arguments = FITS["DDPM of images"]()
    trained(model, arguments | {"checkpoint": tmp_path}, steps=15)
    assert torch.equal(
        trained(model, arguments | {"checkpoint": tmp_path}), trained(model, arguments)
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [(3,), (1, 12, 12)])
def test_seeds_repeat_exactly_and_leave_torch_as_it_was(family, shape):
    x = torch.randn(300, *shape)
    model = small(family, x, timesteps=200).to("cuda")
    holed = x[:4].flatten(1).index_fill(1, torch.tensor([0]), torch.nan).view(4, *shape)
    state = torch.cuda.get_rng_state()

    def results():
        yield trained(model, {"data": x}, steps=10)
        yield model.sample(50, seed=0)
        yield model.elbo(x[:20], samples=32, seed=0).terms["levels"]
        yield model.log_likelihood(x[:4], samples=64, seed=0).value
        yield model.impute(holed, draws=2, seed=0)

    assert all(map(torch.equal, results(), results(), strict=True))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cudnn.allow_tf32


def test_a_posterior_repeats_exactly():
    prior, y = linear_vae().to("cuda"), torch.randn(6, 5).cuda()
    unit = torch.arange(6).repeat_interleave(5)

    def model():
        scale = pyro.sample("scale", pyro.distributions.LogNormal(0.0, 0.5))
        with pyro.plate("unit", 6):
            x = prior.prior("x")[..., 0]
        with pyro.plate("reading", 30):
            pyro.sample("y", pyro.distributions.Normal(x[unit], scale), obs=y.flatten())

    first, second = (probgen.posterior(model, draws=250, progress=False, seed=0) for _ in range(2))
    assert first.posterior["x"].equals(second.posterior["x"])


@pytest.mark.parametrize("matmul", ["highest", "high"])
def test_scores_keep_the_digits_of_float32(matmul):
    x, noise = torch.randn(2, 64, 3, 16, 16)
    ddpm = small("DDPM", x, width=64)
    exact = copy.deepcopy(ddpm).double().predict_noise(x, 5)
    torch.set_float32_matmul_precision(matmul)
    try:
        found = ddpm.to("cuda").predict_noise(x, 5)
        assert torch.get_float32_matmul_precision() == matmul
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (found.cpu() - exact).norm() < 2e-6 * exact.norm()  # TF32 is a hundred times further.
    exact = copy.deepcopy(ddpm).cpu().double().noise_loss(x, 5, noise)
    assert torch.allclose(ddpm.noise_loss(x, 5, noise).cpu().double(), exact, rtol=2e-6)


@pytest.mark.parametrize(("cells", "steps", "device"), [(2, 100, "cpu"), (2000, 1000, "cuda")])
def test_cuda_is_the_default_where_it_pays_and_the_model_comes_home(cells, steps, device):
    x, seen = torch.randn(200, cells), set()
    vae = probgen.VAE.from_data(x)
    vae.decoder.register_forward_hook(lambda _, __, out: seen.add(out.device.type))
    probgen.fit(vae, x, steps=steps, max_seconds=1, progress=False)
    assert seen == {device}
    assert vae.sample(1).is_cpu


def test_bfloat16_serves_a_very_large_vae_without_costing_it_anything():
    x = (2 * torch.randn(20_000, 6) @ torch.randn(6, 500)).sigmoid().bernoulli()
    bounds, moved = {True: [], False: []}, []
    for seed in range(3):
        for bfloat16, found in bounds.items():
            vae = probgen.VAE((500,), likelihood="bernoulli", width=1024, seed=seed)
            options = {"batch_size": 1024, "bfloat16": bfloat16, "device": "cuda", "seed": seed}
            fit(vae, x[:16_000], steps=300, **options)
            found.append(vae.elbo(x[16_000:], samples=8, seed=0).value.mean().item())
            moved.append(weights(vae))
    assert not torch.equal(*moved[:2])
    assert np.mean(bounds[True]) == pytest.approx(np.mean(bounds[False]), abs=0.5)
