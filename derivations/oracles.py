"""Exact answers, reached without the formulas under test. Nothing here imports probgen.

The oracles know the one-step definitions and the Gaussian density, and no more: they never form
an alpha-bar, a bridge weight or a closed-form KL. They work to 120 digits, since a chain with
betas near 0 and near 1 has a covariance that float64 cannot invert.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property, lru_cache

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 120


def exact(values):
    """Return numbers as an array of high-precision ones."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return np.array(np.frompyfunc(mp.mpf, 1, 1)(np.array(values, dtype=object)), dtype=object)


def solve(matrix, right):
    """Return X with matrix @ X = right, by Gauss-Jordan elimination."""
    rows, n = exact(np.column_stack([matrix, right])), len(matrix)
    for i in range(n):
        pivot = i + np.argmax(abs(rows[i:, i]))
        rows[[i, pivot]] = rows[[pivot, i]]
        rows[i] = rows[i] / rows[i, i]
        for j in range(n):
            if j != i and rows[j, i]:
                rows[j] = rows[j] - rows[i] * rows[j, i]
    return rows[:, n:].reshape(np.shape(right))


class Gaussian:
    """A joint Gaussian. Marginals are blocks of its covariance, conditionals Schur complements."""

    def __init__(self, mean, cov):
        self.mean, self.cov = mean, cov

    @classmethod
    def of_links(cls, gains, offsets, variances):
        """The law of x = gains @ x + offsets + independent noises with these variances."""
        eye = np.eye(len(offsets))
        inverse = solve(eye - exact(gains), eye)
        return cls(inverse @ exact(offsets), inverse * exact(variances) @ inverse.T)

    def __getitem__(self, index):
        index = np.atleast_1d(np.arange(len(self.mean))[index])
        return Gaussian(self.mean[index], self.cov[np.ix_(index, index)])

    def of(self, hidden, given):
        """The law of the variables `hidden` given {variable: value}."""
        hidden = np.atleast_1d(np.arange(len(self.mean))[hidden])
        part = self[[*given, *hidden]]
        mean, cov = part.mean, part.cov
        for value in given.values():
            gain = cov[1:, 0] / cov[0, 0]
            mean = mean[1:] + gain * (exact(value).item() - mean[0])
            cov = cov[1:, 1:] - np.outer(gain, cov[0, 1:])
        return Gaussian(mean, cov)

    @property
    def m(self):
        """The mean of a single variable."""
        return self.mean.item()

    @property
    def v(self):
        """The variance of a single variable."""
        return self.cov.item()

    @cached_property
    def root(self):
        """The lower triangular root of the covariance."""
        root, rest = self.cov * 0, self.cov
        for i in range(len(rest)):
            root[:, i] = rest[:, i] / mp.sqrt(rest[i, i])
            root[:i, i] = 0
            rest = rest - np.outer(root[:, i], root[:, i])
        return root

    @cached_property
    def _log_peak(self):
        return -mp.log(np.prod(self.root.diagonal() ** 2 * (2 * mp.pi))) / 2

    def at(self, noise):
        """The draw that these standard normal numbers make."""
        return self.mean + self.root @ exact(noise).reshape(-1)

    def logpdf(self, x):
        z = exact(x).reshape(-1) - self.mean
        for i in range(len(z)):
            z[i] = (z[i] - self.root[i, :i] @ z[:i]) / self.root[i, i]
        return self._log_peak - z @ z / 2

    def expect(self, function):
        """The mean of function(x), by a rule that is exact for polynomials up to cubics."""
        reach = self.root.T * mp.sqrt(len(self.mean))
        points = [*(self.mean + reach), *(self.mean - reach)]
        return sum(function(x) for x in points) / len(points)

    def kl(self, other):
        """KL(self || other), from its definition."""
        return self.expect(lambda x: self.logpdf(x) - other.logpdf(x))


def normal(mean, variance):
    """Independent Gaussians."""
    mean = exact(mean).reshape(-1)
    return Gaussian(mean, exact(np.diag(exact(variance).reshape(-1) + 0 * mean)))


def forward_chain(betas, mean=0, variance=1):
    """The joint law of x_0, ..., x_T for one cell, with x_0 ~ N(mean, variance)."""
    return _forward_chain(tuple(betas), mean, variance)


@lru_cache(64)
def _forward_chain(betas, mean, variance):
    gains = np.diag(np.array([mp.sqrt(1 - beta) for beta in exact(betas)]), k=-1)
    return Gaussian.of_links(gains, [mean] + [0] * len(betas), [variance, *betas])


def top_down(top, conditional, depth):
    """The joint law of z_0, ..., z_depth from z_depth's, and linear conditionals(level, above)."""
    at_zero = [conditional(level, 0) for level in range(depth)]
    slopes = [conditional(level, 1).m - at_zero[level].m for level in range(depth)]
    laws = [*at_zero, top]
    gains = np.diag(np.array(slopes, dtype=object), k=1)
    return Gaussian.of_links(gains, [law.m for law in laws], [law.v for law in laws])


class Hierarchy:
    """One cell of a linear hierarchy. Variable 0 is the data, and 1..depth are the levels.

    Subclasses give `depth`, the conditionals `p(level, above)`, and the guide `q(x)`, a joint law
    whose variable i is level i + 1.
    """

    @cached_property
    def joint(self):
        return top_down(normal(0, 1), self.p, self.depth)

    def evidence(self, x):
        return self.joint[0].logpdf(x)

    def gap(self, x):
        """The KL from the guide to the true posterior."""
        return self.q(x).kl(self.joint.of(slice(1, None), {0: x}))

    def elbo(self, x):
        return self.evidence(x) - self.gap(x)

    def reconstruction(self, x):
        return self.q(x)[0].expect(lambda z: self.p(0, z.item()).logpdf(x))

    def prior(self, x):
        return self.q(x)[-1].kl(normal(0, 1))

    def level(self, x, level):
        """E log q(z_level | above, x) / p(z_level | above), over the pair of them."""
        pair = self.q(x)[[level - 1, level]]
        return pair.expect(
            lambda z: pair.of(0, {1: z[1]}).logpdf(z[0]) - self.p(level, z[1]).logpdf(z[0])
        )


@dataclass(frozen=True)
class LinearDiffusion(Hierarchy):
    """A DDPM whose network puts out slopes[t - 1] * x_t + offsets[t - 1]."""

    betas: tuple
    slopes: tuple
    offsets: tuple
    prediction: str = "noise"
    variance: str = "beta"

    @property
    def depth(self):
        return len(self.betas)

    @property
    def chain(self):
        return forward_chain(self.betas)

    def q(self, x):
        return self.chain.of(slice(1, None), {0: x})

    def noised(self, x, t, noise):
        return self.chain.of(t, {0: x}).at(noise).item()

    def bridge(self, x_t, x, t, s=None):
        return self.chain.of(t - 1 if s is None else s, {0: x, t: x_t})

    def estimates(self, x_t, t):
        """The x_0 and the noise that would make both this x_t and the network's output."""
        kernel, x_t = self.chain.of(t, {0: 1}), mp.mpf(x_t)
        signal, spread = kernel.m, mp.sqrt(kernel.v)
        meaning = {"noise": [0, 1], "data": [1, 0], "velocity": [-spread, signal]}
        output = self.slopes[t - 1] * x_t + self.offsets[t - 1]
        return solve([[signal, spread], meaning[self.prediction]], [x_t, output])

    def move(self, x_t, t, s):
        """The model's move from t down to s: the bridge to its estimate of x_0."""
        estimate, forward = self.estimates(x_t, t)[0], self.chain.of(t, {s: 0})
        if s == 0:
            return normal(estimate, forward.v)
        bridge = self.bridge(x_t, estimate, t, s)
        return normal(bridge.m, forward.v if self.variance == "beta" else bridge.v)

    def p(self, level, above):
        return self.move(above, level + 1, level)

    def step_kl(self, x, t, noise):
        x_t = self.noised(x, t, noise)
        return self.bridge(x_t, x, t).kl(self.p(t - 1, x_t))

    def noise_error(self, x, t, noise):
        return (noise - self.estimates(self.noised(x, t, noise), t)[1]) ** 2

    def simple_loss(self, x):
        """The sum over all steps of the mean squared error in the noise."""
        steps = range(1, self.depth + 1)
        return normal(0, 1).expect(lambda e: sum(self.noise_error(x, t, e.item()) for t in steps))


def best_diffusion(betas, mean=0, variance=1, **options):
    """The LinearDiffusion that predicts E[noise | x_t] for N(mean, variance) data."""
    data = forward_chain(betas, mean, variance)

    def best(x_t, t):
        kernel = data.of(t, {0: data.of(0, {t: x_t}).m})
        return (x_t - kernel.m) / mp.sqrt(kernel.v)

    steps = range(1, len(betas) + 1)
    slopes, offsets = [best(1, t) - best(0, t) for t in steps], [best(0, t) for t in steps]
    return LinearDiffusion(tuple(betas), tuple(slopes), tuple(offsets), **options)


@dataclass(frozen=True)
class LinearLadder(Hierarchy):
    """A hierarchical VAE with linear networks, each given as (slope, offset, variance).

    links[level] is p(z_level | z_{level + 1}), with z_0 the data. readings[level - 1] is the
    encoder's Gaussian, which below the top counts as a noisy measurement of that level.
    """

    links: tuple
    readings: tuple

    @property
    def depth(self):
        return len(self.links)

    def p(self, level, above):
        slope, offset, variance = self.links[level]
        return normal(mp.mpf(above) * slope + offset, variance)

    def q(self, x):
        read = [normal(mp.mpf(x) * slope + offset, v) for slope, offset, v in self.readings]

        def measured(index, above):
            prior, reading = self.p(index + 1, above), read[index]
            pair = Gaussian.of_links([[0, 0], [1, 0]], [prior.m, 0], [prior.v, reading.v])
            return pair.of(0, {1: reading.m})

        return top_down(read[-1], measured, self.depth - 1)


class FactorModel:
    """z ~ N(0, I) and x ~ N(weight @ z + bias, scale^2 I), as one joint law of (z, x)."""

    def __init__(self, weight, bias, scale):
        dim, self.latents = weight.shape
        gains = np.zeros((self.latents + dim,) * 2)
        gains[self.latents :, : self.latents] = weight.tolist()
        offsets = [0] * self.latents + exact(bias).tolist()
        self.joint = Gaussian.of_links(
            gains, offsets, [1] * self.latents + [mp.mpf(scale) ** 2] * dim
        )
        self.z, self.x = slice(self.latents), slice(self.latents, None)

    def evidence(self, x):
        return self.joint[self.x].logpdf(x)

    def posterior(self, x):
        return self.joint.of(self.z, dict(enumerate(exact(x), self.latents)))

    def decoder(self, z):
        return self.joint.of(self.x, dict(enumerate(z)))

    def elbo(self, x, q):
        return self.evidence(x) - q.kl(self.posterior(x))


def integrate(function, centres, scales, reach=12, points=241):
    """Integrate a smooth bump in one or two variables, by the trapezoid rule in float64.

    For Gaussian tails its error falls faster than any power of the spacing, as long as the grid,
    centre ± reach * scale, covers the bump and is finer than its narrowest part.
    """
    centres, scales = np.atleast_1d(centres).astype(float), np.atleast_1d(scales).astype(float)
    line = np.linspace(-reach, reach, points)
    grids = np.meshgrid(*(c + s * line for c, s in zip(centres, scales, strict=True)))
    return np.sum(function(*grids)) * np.prod(scales * 2 * reach / (points - 1))


def binary_rows(width):
    """Every row of zeros and ones."""
    return np.array(list(itertools.product([0.0, 1.0], repeat=width)))


def rounded_gaussian(mean, scale, levels):
    """The mass of each whole number, from a Gaussian's CDF to 120 digits."""
    edges = [-mp.inf, *(k + 0.5 for k in range(levels - 1)), mp.inf]
    z = [(edge - mp.mpf(mean)) / scale for edge in edges]
    pairs = itertools.pairwise(z)
    return [mp.ncdf(b) - mp.ncdf(a) if a < 0 else mp.ncdf(-a) - mp.ncdf(-b) for a, b in pairs]


def data_mean(function, mean, variance):
    """The mean over N(mean, variance) data of something quadratic in x."""
    return normal(mean, variance).expect(lambda x: function(x.item()))


def best_shift(loss):
    """The minimiser of a quadratic."""
    down, here, up = (loss(shift) for shift in (-1, 0, 1))
    return (down - up) / (2 * (down - 2 * here + up))
