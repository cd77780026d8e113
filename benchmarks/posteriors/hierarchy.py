"""Subjects with a few readings each of a curve that has a VAE as its prior, and the true answer."""

import functools
import math

import pyro
import pyro.distributions as dist
import torch

import probgen
from benchmarks.posteriors.published import Problem

SUBJECTS = {f"hierarchy_{subjects}": subjects for subjects in (12, 300, 3000)}
NAMES = tuple(SUBJECTS)
POINTS, EFFECT, NOISE = 12, 0.5, 0.3
LARGEST_ORACLE = 300


def model(prior, treated, who, at, y):
    effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.5))
    with pyro.plate("subject", len(treated)):
        curve = prior.prior("curve", mean=True)
    with pyro.plate("reading", len(y)):
        pyro.sample("y", dist.Normal(curve[who, at] + effect * treated[who], noise), obs=y)


def curves(rows, generator):
    """Simulate growth curves that differ in their level, their height and the time of the spurt."""
    level, height, timing = torch.randn(3, rows, 1, generator=generator)
    time = torch.linspace(-1, 1, POINTS)
    return 0.5 * level + 2 * (0.3 * height).exp() * torch.sigmoid(5 * (time - 0.3 * timing))


@functools.cache
def fitted_prior():
    generator = torch.Generator().manual_seed(0)
    # Without a little noise the decoder's scale would shrink for as long as the fit ran.
    rows = curves(3000, generator) + 0.03 * torch.randn(3000, POINTS, generator=generator)
    prior = probgen.VAE.from_data(rows, latent_dim=3, width=32, depth=1, seed=0)
    probgen.fit(prior, rows, steps=1500, seed=0, progress=False)
    return prior


def readings(subjects):
    """Return (treated, who, at, y): 3 to 6 readings a subject, every other subject treated."""
    generator = torch.Generator().manual_seed(subjects)
    treated = (torch.arange(subjects) % 2).float()
    counts = torch.randint(3, 7, (subjects, 1), generator=generator)
    order = torch.rand(subjects, POINTS, generator=generator).argsort(1)
    who, at = (order < counts).nonzero().T.contiguous()
    mean = curves(subjects, generator)[who, at] + EFFECT * treated[who]
    return treated, who, at, mean + NOISE * torch.randn(len(who), generator=generator)


def quadrature(prior, treated, who, at, y, spacing=0.125, nodes=21):
    """Return the log evidence and the moments of effect and noise, with no sampling.

    Each subject's latents are summed on a grid of this spacing, at each of `nodes` x `nodes` values
    of (effect, log noise). Those span 8 sds either way, as rougher passes locate them.
    """
    centre, spread = torch.tensor([0.0, -1.0]).double(), torch.tensor([0.25, 0.125]).double()
    for step, count in [(0.3, 11)] * 4 + [(spacing, nodes)]:
        axes = centre[:, None] + spread[:, None] * torch.linspace(-8, 8, count).double()
        effect, log_noise = axes
        log_mass = _log_likelihood(prior, treated, who, at, y, step, effect, log_noise.exp())
        log_mass += dist.Normal(0.0, 1.0).log_prob(effect)[:, None]
        log_mass += dist.Normal(-1.0, 0.5).log_prob(log_noise)
        gaps = axes[:, 1] - axes[:, 0]
        log_evidence = log_mass.logsumexp((0, 1))
        mass = (log_mass - log_evidence).exp()
        margins = torch.stack([mass.sum(1), mass.sum(0)])
        centre, spread = _moments(axes, margins)
        spread = spread.maximum(gaps / 4)  # A grid cannot see a spread far below its own.
    means, sds = _moments(torch.stack([effect, log_noise.exp()]), margins)
    reference = {s: (means[i].numpy(), sds[i].numpy()) for i, s in enumerate(("effect", "noise"))}
    return float(log_evidence + gaps.log().sum()), reference


def _moments(values, mass):
    mean = (mass * values).sum(1)
    return mean, (mass * (values - mean[:, None]) ** 2).sum(1).sqrt()


@torch.no_grad()
def _log_likelihood(prior, treated, who, at, y, spacing, effect, noise, radius=6.0):
    """Return log p(y | effect, noise) for every pair of the two."""
    axis = torch.arange(-radius, radius + spacing, spacing)
    z = torch.cartesian_prod(axis, axis, axis)
    z = z[z.norm(dim=1) < radius]
    log_weight = dist.Normal(0.0, 1.0).log_prob(z).sum(1) + 3 * math.log(spacing)
    curve = prior.decode(z).mean.T.contiguous()
    total = (-len(y) * (noise * math.sqrt(2 * math.pi)).log()).repeat(len(effect), 1)
    for subject, dose in enumerate(treated):
        residual = y[who == subject, None] - curve[at[who == subject]]
        mean = residual.mean(0)
        within = ((residual - mean) ** 2).sum(0)
        shifts = dose * effect.float() if dose else torch.zeros(1)
        for row, shift in zip(total.chunk(len(shifts)), shifts, strict=True):
            squares = within + len(residual) * (mean - shift) ** 2
            # Leave out the points that are negligible at both the least and the most noise.
            ends = log_weight - squares / (2 * noise[[0, -1], None].float() ** 2)
            keep = (ends > ends.amax(1, keepdim=True) - 25).any(0)
            terms = log_weight[keep] - squares[keep] / (2 * noise[:, None].float() ** 2)
            row += terms.logsumexp(1)
    return total


def load(name, folder=None, oracle=True):
    """Return one of `NAMES`. The data are simulated, so the folder is not read."""
    args = (fitted_prior(), *readings(SUBJECTS[name]))
    if not oracle or SUBJECTS[name] > LARGEST_ORACLE:
        return Problem(model, args, {})
    log_evidence, reference = quadrature(*args)
    return Problem(model, args, reference, log_evidence)
