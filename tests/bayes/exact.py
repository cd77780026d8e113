"""Models whose posterior and evidence are known by other means, and assertions against them."""

import math
from typing import NamedTuple

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import integrate, special, stats

import probgen

Y = torch.tensor([0.3, 1.2, -0.4, 2.0, 0.9, 1.1])
SCHOOLS = (
    torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18]),
    torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12]),
)
MAX_STDERR = 0.1


def run(model, *args, **options):
    return probgen.posterior(model, *args, **{"progress": False, "seed": 0} | options)


def assert_expectation(draws, expected):
    """Hold (chains, draws, ...) to a mean, within five standard errors by ArviZ's ESS, capped."""
    draws = np.asarray(draws, float)
    cells = draws.reshape(*draws.shape[:2], -1)
    size = az.ess(az.convert_to_dataset(cells), method="mean")["x"].values.reshape(draws.shape[2:])
    error = draws.std((0, 1)) / np.sqrt(np.nan_to_num(size, nan=math.inf).clip(400))
    gap = abs(draws.mean((0, 1)) - np.asarray(expected))
    assert (gap <= 5 * error + 1e-9).all(), f"off by {gap}, with standard error {error}"


def assert_chance(events, expected):
    """The same for how often something happens, which may be too seldom to show in the draws."""
    expected, found = np.asarray(expected), np.asarray(events).mean((0, 1))
    assert (abs(found - expected) <= 5 * np.sqrt(expected * (1 - expected) / 1000) + 2e-3).all()


def assert_evidence(idata, expected):
    facts = idata.posterior.attrs
    assert facts["evidence_reliable"]
    assert facts["log_evidence_stderr"] < MAX_STDERR
    assert abs(facts["log_evidence"] - expected) < 5 * facts["log_evidence_stderr"] + 1e-5


def assert_posterior(idata, name, mean, variance, evidence=None):
    assert idata.posterior.attrs["converged"]
    draws = idata.posterior[name].values
    assert_expectation(draws, mean)
    assert_expectation((draws - np.asarray(mean)) ** 2, variance)
    if evidence is not None:
        assert_evidence(idata, evidence)


def by_quadrature(density, low, high):
    """Return the mean, the variance and the log of the mass."""
    mass, first, second = (
        integrate.quad(lambda v, k=k: v**k * density(v), low, high, epsabs=0)[0] for k in range(3)
    )
    return first / mass, second / mass - (first / mass) ** 2, math.log(mass)


def on_grid(values, log_mass):
    """The same from the log mass at each point of a grid."""
    total = special.logsumexp(log_mass)
    weights = np.exp(log_mass - total)
    mean = (weights * values).sum()
    return mean, (weights * (values - mean) ** 2).sum(), total


def normal(y=Y, shape=(), **plate):
    m = pyro.sample("m", dist.Normal(0, 1))
    with pyro.plate("rows", len(y), **plate) as rows:
        pyro.sample("y", dist.Normal(m.expand(shape), 1), obs=y[rows])


def schools(sigma, y, centred=True):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(y)):
        if centred:
            theta = pyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def exact_schools(sigma, y):
    """Return the mean and variance of log tau, and the log evidence."""
    log_tau, step = np.linspace(-12, 8, 401, retstep=True)
    log_mass = [
        stats.multivariate_normal(cov=25 + np.diag(sigma.numpy() ** 2 + tau**2)).logpdf(y)
        + math.log(stats.halfcauchy(0, 5).pdf(tau) * tau * step)
        for tau in np.exp(log_tau)
    ]
    return on_grid(log_tau, np.array(log_mass))


class Subjects(NamedTuple):
    """Linear random effects: 3 latents and 3 to 6 readings each, a shared effect and noise."""

    basis: torch.Tensor
    treated: torch.Tensor
    who: torch.Tensor
    at: torch.Tensor
    y: torch.Tensor

    @classmethod
    def simulate(cls, n):
        basis = torch.linspace(0, 3, 12)[:, None].mul(torch.arange(3)).cos()
        who, at = (torch.rand(n, 12).argsort(1) < torch.randint(3, 7, (n, 1))).nonzero().T
        treated = (torch.arange(n) % 2).float()
        mean = (torch.randn(n, 3) @ basis.T)[who, at] + 0.5 * treated[who]
        return cls(basis, treated, who, at, mean + 0.3 * torch.randn(len(who)))

    def model(self, prior=None):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.5))
        with pyro.plate("subject", len(self.treated)):
            if prior is None:
                curve = pyro.sample("z", dist.Normal(torch.zeros(3), 1).to_event(1)) @ self.basis.T
            else:
                curve = prior.prior("curve", mean=True)
        mean = curve[self.who, self.at] + effect * self.treated[self.who]
        with pyro.plate("reading", len(self.y)):
            pyro.sample("y", dist.Normal(mean, noise), obs=self.y)

    def log_likelihoods(self, effect, noise):
        """Each subject's Gaussian marginal, in a last dim, at arrays of the shared latents."""
        found = []
        for subject, dose in enumerate(self.treated.tolist()):
            own = self.who == subject
            rows = self.basis[self.at[own]].double().numpy()
            spectrum, axes = np.linalg.eigh(rows @ rows.T)
            residual = (self.y[own].numpy() - dose * effect[..., None]) @ axes
            sd = np.sqrt(spectrum + noise[..., None] ** 2)
            found.append(stats.norm.logpdf(residual, 0, sd).sum(-1))
        return np.stack(found, -1)

    def grid(self):
        """Return the effect and the noise on a grid that spans their posterior."""
        steps = np.linspace(-1, 1, 61) / math.sqrt(len(self.treated))
        return np.meshgrid(0.5 + 16 * steps, np.exp(-1.2 + 6 * steps))

    def log_mass(self):
        effect, noise = self.grid()
        log_prior = stats.norm.logpdf(effect) + stats.norm(-1, 0.5).logpdf(np.log(noise))
        cell = (effect[0, 1] - effect[0, 0]) * math.log(noise[1, 0] / noise[0, 0])
        return self.log_likelihoods(effect, noise).sum(-1) + log_prior + math.log(cell)

    def exact(self):
        """Return the mean, variance and log evidence, for the effect and for the noise."""
        return [on_grid(values, self.log_mass()) for values in self.grid()]
