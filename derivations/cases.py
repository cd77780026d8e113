"""Generated cases: a probgen model with linear networks, and the oracle of the same model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import nn

import probgen
from derivations import oracles
from derivations.compare import PARTICLES, balanced_noise, close, constant_noise, floats, tensor
from probgen.testing.strategies import betas, linear_gaussians, quiet_schedule, reals, rows, scales
from probgen.testing.strategies import tensors as arrays

claim, unmet = pytest.mark.claim, pytest.mark.unmet

TOY = (0.36, 0.36)


def ordinary_betas(min_steps=1, max_steps=4):
    """Betas for which a float64 grid, or real Monte Carlo, can resolve every step."""
    return betas(min_steps, max_steps, least=0.05, most=0.9)


def log_density(program, values, *args, **options):
    """The log density of a Pyro program at given values of its sites."""
    return (
        poutine.trace(poutine.condition(program, values)).get_trace(*args, **options).log_prob_sum()
    )


def pyro_elbo(model, guide, *args, estimator=Trace_ELBO, **options):
    """What stock Pyro makes of a pair with linear networks, free of Monte Carlo error."""
    elbo = estimator(PARTICLES, max_plate_nesting=1, vectorize_particles=True)
    with balanced_noise():
        return -elbo.loss(model, guide, *args, **options)


def exact_elbo(model, x, context=None, **options):
    """The value and terms of `model.elbo` with linear networks, free of Monte Carlo error."""
    if isinstance(model, probgen.DDPM):
        found = []
        for sign in (-1, 1):
            with constant_noise(sign):
                found.append(model.elbo(x, context, **options))
    else:
        with balanced_noise():
            found = [model.elbo(x, context, samples=PARTICLES)]
    parts = [{"value": estimate.value, **estimate.terms} for estimate in found]
    return {name: sum(part[name] for part in parts) / len(parts) for name in parts[0]}


def first_loss(model, x, context=None, batch_size=PARTICLES, **options):
    """The loss of the first batch of `fit`, which is at the weights that the model came with."""
    options |= {"steps": 1, "learn_units": False, "progress": False, "device": "cpu", "seed": 0}
    held = x if context is None else (x, context)
    with balanced_noise():
        history = probgen.fit(model, x, context, validation=held, batch_size=batch_size, **options)
    return history.train_loss[0]


class Line(nn.Module):
    """slopes * x + offsets (+ context) in every cell. With steps, each step has its own pair."""

    def __init__(self, slopes, offsets):
        super().__init__()
        self.slopes, self.offsets = nn.Parameter(tensor(slopes)), nn.Parameter(tensor(offsets))

    def forward(self, x, t, context=0):
        index = t.long()[:, None] - 1
        return self.slopes[index] * x + self.offsets[index] + context


class Link(nn.Module):
    """Gaussians N(slope * x + offset (+ context), variance), side by side."""

    def __init__(self, *links, pair=True):
        super().__init__()
        self.links, self.pair = nn.Parameter(tensor(links)), pair

    def forward(self, x, context=0):
        mean = torch.cat([slope * x + offset + context for slope, offset, _ in self.links], -1)
        logvar = self.links[:, 2].log().repeat_interleave(x.shape[-1]).expand_as(mean)
        return (mean, logvar) if self.pair else mean


@dataclass
class Case:
    """Rows x whose cells all follow one scalar oracle. A context adds to every network's output."""

    plain: oracles.Hierarchy
    x: torch.Tensor
    context: float | None = None

    def per_row(self, function, *others):
        """Sum function(cell, *other cells) over each row."""
        return self.per_cell(function, *others).sum(-1)

    def per_cell(self, function, *others):
        cells = [floats(v).astype(object) for v in (self.x, *others)]
        return np.frompyfunc(function, len(cells), 1)(*cells)

    def close(self, actual, expected, dtype=torch.float64):
        """Compare log densities or divergences, sums of z^2 / 2 for standardised residuals z.

        Rounding moves each z by about kappa roundings, and so each term by z times that.
        """
        total = np.abs(floats(expected)).sum()
        close(actual, expected, total + self.kappa * (1 + math.sqrt(total)) * self.x.numel(), dtype)

    def path(self, noises):
        """Return the guide's draw at given noises (depth, *x.shape), as values for Pyro's sites."""
        cells = zip(self.x.flatten().tolist(), noises.flatten(1).T, strict=True)
        drawn = tensor([self.oracle.q(x).at(noise) for x, noise in cells]).T.reshape(noises.shape)
        return {self.model.site(level): z for level, z in enumerate(drawn, 1)}

    def draw_path(self, data):
        return self.path(
            data.draw(arrays((self.plain.depth, *self.x.shape), reals(3)), label="noises")
        )

    def on_path(self, function, path):
        """Sum function(x, levels) over all cells."""
        return self.per_row(lambda x, *levels: function(x, levels), *path.values()).sum()

    @property
    def options(self):
        return {"context_dim": None if self.context is None else 1}


class Diffusion(Case):
    @cached_property
    def oracle(self):
        offsets = oracles.exact(self.plain.offsets) + (self.context or 0)
        return replace(self.plain, offsets=tuple(offsets))

    @cached_property
    def model(self):
        return self.build()

    def build(self, **options):
        plain = self.plain
        options |= {"prediction": plain.prediction, "variance": plain.variance, **self.options}
        network = Line(plain.slopes, plain.offsets)
        return probgen.DDPM(
            self.x.shape[1:], quiet_schedule(plain.betas), network=network, **options
        )

    @property
    def kappa(self):
        """The size of a reverse step's mean, over the narrowest step's scale."""
        betas = np.array(self.plain.betas)
        return (10 + float(self.x.abs().max())) / math.sqrt(betas.min() * (1 - betas.max()))

    def draw_step(self, data, least=1):
        """Return a step and a noise for each row, and the step again for each cell."""
        steps = st.integers(least, self.plain.depth)
        t = data.draw(arrays(self.x.shape[:1], steps, torch.long), label="t")
        return (
            t,
            data.draw(arrays(self.x.shape, reals(4)), label="noise"),
            t[:, None].expand_as(self.x),
        )


class Ladder(Case):
    @cached_property
    def oracle(self):
        def shifted(links):
            return tuple((a, oracles.mp.mpf(b) + (self.context or 0), v) for a, b, v in links)

        return oracles.LinearLadder(shifted(self.plain.links), shifted(self.plain.readings))

    @cached_property
    def model(self):
        return self.build()

    def build(self, **options):
        (data, *upper), width = self.plain.links, self.x.shape[1]
        options |= {"encoder": Link(*self.plain.readings), "decoder": Link(data, pair=False)}
        options |= {"scale": math.sqrt(data[2]), **self.options}
        if not upper:
            return probgen.VAE(width, width, **options)
        priors = [Link(link) for link in upper]
        return probgen.HierarchicalVAE(width, [width] * self.plain.depth, priors=priors, **options)

    @property
    def kappa(self):
        variances = [v for *_, v in self.plain.links + self.plain.readings]
        return 2**self.plain.depth * (10 + float(self.x.abs().max())) / math.sqrt(min(variances))


def _data():
    return st.integers(1, 2).flatmap(lambda width: rows((width,), max_rows=2))


def _several(elements, n):
    return st.lists(elements, min_size=n, max_size=n).map(tuple)


@st.composite
def diffusions(draw, min_steps=1, steps=None, **fixed):
    chosen = tuple(draw(betas(min_steps, 4) if steps is None else steps))
    slopes, offsets = (draw(_several(reals(2), len(chosen))) for _ in range(2))
    options = {
        "prediction": draw(st.sampled_from(["noise", "data", "velocity"])),
        "variance": draw(st.sampled_from(["beta", "posterior"])),
    }
    plain = oracles.LinearDiffusion(chosen, slopes, offsets, **options | fixed)
    return Diffusion(plain, draw(_data()), draw(st.none() | reals(2)))


@st.composite
def ladders(draw, min_depth=1, max_depth=3, contexts=None):
    link = st.tuples(reals(2), reals(2), scales(1e-3, 10))
    depth = draw(st.integers(min_depth, max_depth))
    plain = oracles.LinearLadder(draw(_several(link, depth)), draw(_several(link, depth)))
    return Ladder(
        plain, draw(_data()), draw(st.none() | reals(2) if contexts is None else contexts)
    )


def toy(x=1.0, mean=0, variance=1, betas=TOY, **options):
    """Two large steps, with the best denoiser of N(mean, variance) data."""
    return Diffusion(oracles.best_diffusion(betas, mean, variance), tensor([[x]]), **options)


def unit_vae(x=0.0, decoder=(1, 0, 1), encoder=(0.5, 0, 0.5)):
    """z ~ N(0, 1) and x ~ N(z, 1), with the exact guide N(x / 2, 1 / 2)."""
    return Ladder(oracles.LinearLadder((decoder,), (encoder,)), tensor([[x]]))


def fixed_guide(mean, logvar, **options):
    """A VAE whose guide is one diagonal Gaussian for every row. By default x ~ N(z, I)."""
    options = {"shape": len(mean), "scale": 1.0, "decoder": lambda z: z} | options

    def encoder(x):
        return mean.expand(len(x), -1), logvar.expand(len(x), -1)

    return probgen.VAE(latent_dim=len(mean), encoder=encoder, **options).to(mean.dtype)


def fixed_decoder(output, likelihood, **options):
    """p(x | z) for a decoder that puts out these means or logits."""
    model = probgen.VAE(
        len(output),
        len(output),
        likelihood=likelihood,
        decoder=lambda z: z,
        **options,
        encoder=nn.Identity(),
    )
    return model.to(output.dtype).decode(output)


@dataclass
class Factors:
    """A VAE with a dense linear decoder and any diagonal guide, at one row."""

    exact: probgen.testing.LinearGaussian
    x: torch.Tensor
    mean: torch.Tensor
    logvar: torch.Tensor

    @cached_property
    def oracle(self):
        return oracles.FactorModel(self.exact.weight, self.exact.bias, self.exact.scale)

    @cached_property
    def q(self):
        return oracles.normal(self.mean, [oracles.mp.exp(v) for v in self.logvar.tolist()])

    def build(self, **options):
        decoder = nn.Linear(*self.exact.weight.T.shape, dtype=torch.float64)
        decoder.load_state_dict({"weight": self.exact.weight, "bias": self.exact.bias})
        options |= {"shape": self.exact.dim, "scale": self.exact.scale, "decoder": decoder}
        return fixed_guide(self.mean, self.logvar, **options)

    def close(self, actual, expected):
        # The exact model's own float64 algebra meets a condition number of up to 1 + 24 / scale^2.
        close(
            actual, expected, (1 + np.abs(floats(expected)).sum()) * (10 + 24 / self.exact.scale**2)
        )


@st.composite
def factor_models(draw, max_latent_dim=2):
    exact = draw(linear_gaussians(max_latent_dim=max_latent_dim))
    guide = [draw(arrays((exact.latent_dim,), reals(3))) for _ in range(2)]
    return Factors(exact, draw(arrays((1, exact.dim))), *guide)


def exact_draws(model, *args, **options):
    with balanced_noise():
        return floats(model.sample(PARTICLES, *args, **options))
