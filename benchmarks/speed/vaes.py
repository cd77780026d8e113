"""A VAE against the one of Pyro's tutorial, from the same weights of the same networks."""

import copy
import gzip
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.importance import vectorized_importance_weights
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import probgen
from benchmarks.speed.timing import Contest, race


class Encoder(nn.Module):
    def __init__(self, cells, hidden, latents):
        super().__init__()
        self.hidden = nn.Linear(cells, hidden)
        self.mean, self.logvar = nn.Linear(hidden, latents), nn.Linear(hidden, latents)

    def forward(self, x):
        h = F.softplus(self.hidden(x))
        return self.mean(h), self.logvar(h)


class Tutorial(nn.Module):
    """A Bernoulli VAE as a hand-written Pyro pair."""

    def __init__(self, cells, hidden, latents):
        super().__init__()
        self.latents = latents
        self.encoder = Encoder(cells, hidden, latents)
        self.decoder = nn.Sequential(
            nn.Linear(latents, hidden), nn.Softplus(), nn.Linear(hidden, cells)
        )

    def model(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("data", len(x)):
            shape = (len(x), self.latents)
            z = pyro.sample("z", dist.Normal(x.new_zeros(shape), x.new_ones(shape)).to_event(1))
            pixels = dist.Bernoulli(self.decoder(z).sigmoid(), validate_args=False)
            pyro.sample("x", pixels.to_event(1), obs=x)

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        with pyro.plate("data", len(x)):
            mean, logvar = self.encoder(x)
            pyro.sample("z", dist.Normal(mean, (logvar / 2).exp()).to_event(1))

    def as_probgen(self, x):
        options = {"encoder": self.encoder, "decoder": self.decoder, "likelihood": "bernoulli"}
        return probgen.VAE(x.shape[1:], self.latents, **options)


def batches(x, size, steps):
    """Shuffled batches straight from a tensor, which is quicker than a DataLoader."""
    while True:
        for index in torch.randperm(len(x))[: len(x) // size * size].view(-1, size):
            yield x[index]
            if (steps := steps - 1) == 0:
                return


def run_svi(pair, x, size, steps):
    svi = SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 1e-3}), Trace_ELBO())
    pyro.clear_param_store()
    with pyro.validation_enabled(False):  # The quicker setting.
        for batch in batches(x, size, steps):
            svi.step(batch)


def run_our_pair(nets, x, size, steps):
    run_svi(nets.as_probgen(x), x, size, steps)


def run_fit(nets, x, size, steps, **options):
    options |= {"batch_size": size, "steps": steps, "device": x.device, "progress": False}
    probgen.fit(nets.as_probgen(x), x, **options)


def run_bare(nets, x, size, steps):
    """Forward, backward and fused Adam in float32, with no probability at all."""
    optimizer = torch.optim.Adam(nets.parameters(), fused=True)
    for batch in batches(x, size, steps):
        optimizer.zero_grad()
        mean, logvar = nets.encoder(batch)
        F.mse_loss(nets.decoder(mean + logvar), batch).backward()
        optimizer.step()


def small_rows():
    """Sixteen binary cells driven by four hidden factors."""
    return (2 * torch.randn(12_000, 4) @ torch.randn(4, 16)).sigmoid().bernoulli()


def large_rows(path):
    """Binarised 28 x 28 images from an IDX file, or else scikit-learn's digits, enlarged."""
    if path:
        with gzip.open(path) as file:
            grey = torch.tensor(np.frombuffer(file.read(), np.uint8, offset=16)) / 255
    else:
        digits = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 16
        grey = F.interpolate(digits, 28, mode="bilinear").clamp(0, 1).repeat_interleave(10, 0)
    return grey.view(-1, 784).bernoulli()


def for_one(x, sizes, size, steps):
    start, name = Tutorial(*sizes).to(x.device), f"VAE {'-'.join(map(str, sizes))}"

    def afresh(runner, **options):
        return lambda: runner(copy.deepcopy(start), x, size, steps, **options)

    peer, floor = afresh(run_svi), afresh(run_bare)
    yield Contest(f"{name}: `fit`, {steps} steps", afresh(run_fit), peer, floor)
    if sizes[0] > 100:
        yield Contest(
            f"{name}: the same, `bfloat16=False`", afresh(run_fit, bfloat16=False), peer, floor, 2
        )
    yield Contest(f"{name}: stock SVI", afresh(run_our_pair), peer, floor, 2)

    nets = copy.deepcopy(start)
    run_fit(nets, x, size, steps)
    model, rows, z = nets.as_probgen(x), x[:32], x.new_zeros(2000, sizes[2])

    @torch.no_grad()
    def weights():
        pyro.clear_param_store()
        with pyro.validation_enabled(False):
            for row in rows.split(1):  # It sums over a plate, so rows go one by one.
                vectorized_importance_weights(
                    nets.model, nets.guide, row, num_samples=5000, max_plate_nesting=1
                )

    yield Contest(
        f"{name}: 5000 importance samples of 32 rows",
        partial(model.log_likelihood, rows, samples=5000, refine=False),
        weights,
        torch.no_grad()(lambda: [nets.decoder(z) is None for _ in range(80)]),
    )


def contests(args):
    yield from for_one(small_rows().to(args.device), (16, 64, 4), 128, 1000)
    yield from for_one(large_rows(args.images).to(args.device), (784, 400, 50), 256, 400)


def races(args):
    rows = large_rows(args.images).to(args.device)
    train, test, start = rows[:-2000], rows[-2000:], Tutorial(784, 400, 50).to(args.device)

    def trained(runner, steps):
        runner(nets := copy.deepcopy(start), train, 256, steps)
        return lambda: -nets.as_probgen(test).elbo(test, samples=8, seed=0).value.mean()

    yield race(
        "VAE 784-400-50: to the bound of 30 epochs",
        partial(trained, run_svi),
        partial(trained, run_fit),
        30 * len(train) // 256,
    )
