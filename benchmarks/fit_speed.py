"""Time `probgen.fit` against the loop of Pyro's VAE tutorial, and against the bare network.

    python benchmarks/fit_speed.py [--images train-images-idx3-ubyte.gz] [--device cuda]

All three start from the same weights of the tutorial's networks, with the same batch size and
number of steps. They take turns, and each time is the median of the repeats. Ours is the whole
call: reading the data, holding out rows, validating and averaging.
"""

import argparse
import copy
import gzip
import statistics
import time

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import probgen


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
    for batch in batches(x, size, steps):
        svi.step(batch)


def run_unchecked_svi(nets, x, size, steps):
    with pyro.validation_enabled(False):
        run_svi(nets, x, size, steps)


def run_our_pair(nets, x, size, steps):
    run_svi(nets.as_probgen(x), x, size, steps)


def run_fit(nets, x, size, steps, **options):
    options |= {"batch_size": size, "steps": steps, "device": x.device, "progress": False}
    probgen.fit(nets.as_probgen(x), x, **options)


def run_fit_float32(nets, x, size, steps):
    run_fit(nets, x, size, steps, bfloat16=False)


def run_bare(nets, x, size, steps):
    """Forward, backward and fused Adam in float32, with no probability at all."""
    optimizer = torch.optim.Adam(nets.parameters(), fused=True)
    for batch in batches(x, size, steps):
        optimizer.zero_grad()
        mean, logvar = nets.encoder(batch)
        F.mse_loss(nets.decoder(mean + logvar), batch).backward()
        optimizer.step()


RUNNERS = {
    "tutorial loop": run_svi,
    "tutorial loop, validation off": run_unchecked_svi,
    "stock SVI on our pair": run_our_pair,
    "probgen.fit": run_fit,
    "probgen.fit, bfloat16=False": run_fit_float32,
    "bare network": run_bare,
}


def timed(runner, start, x, size, steps):
    nets = copy.deepcopy(start)
    pyro.clear_param_store()
    began = time.perf_counter()
    runner(nets, x, size, steps)
    if x.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - began, nets


def held_out_bound(nets, x):
    """Score every contestant with the peer's own code."""
    pyro.clear_param_store()
    return -Trace_ELBO(num_particles=10).loss(nets.model, nets.guide, x) / len(x)


def compare(rows, sizes, size, steps, repeats):
    train, test = rows[:-2000], rows[-2000:]
    start = Tutorial(*sizes).to(rows.device)
    times, bounds = {name: [] for name in RUNNERS}, {name: [] for name in RUNNERS}
    for runner in RUNNERS.values():
        timed(runner, start, train, size, 10)  # First calls pay for imports and kernel set-up.
    for _ in range(repeats):
        for name, runner in RUNNERS.items():
            seconds, nets = timed(runner, start, train, size, steps)
            times[name].append(seconds)
            bounds[name].append(held_out_bound(nets, test) if runner is not run_bare else np.nan)
    print(f"\nVAE {'-'.join(map(str, sizes))}, batch {size}, {steps} steps")
    print(f"{'':32}{'ms a step':>10}{'speed-up':>10}{'held-out bound':>16}")
    peer = statistics.median(times["tutorial loop"])
    for name in RUNNERS:
        seconds, bound = statistics.median(times[name]), statistics.mean(bounds[name])
        print(f"{name:32}{1000 * seconds / steps:10.3f}{peer / seconds:10.2f}{bound:16.2f}")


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", help="a gzipped IDX file of 28 x 28 images, as in MNIST")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    compare(small_rows().to(args.device), (16, 64, 4), 128, args.steps, args.repeats)
    compare(large_rows(args.images).to(args.device), (784, 400, 50), 256, args.steps, args.repeats)


if __name__ == "__main__":
    main()
