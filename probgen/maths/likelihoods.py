"""Observation likelihoods: p(x | z) for one cell, given the decoder's output.

A likelihood holds no weights. It takes `loc`, the decoder's mean or logits, and `log_scale`
where it has a scale, and works elementwise in internal coordinates.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import binary_cross_entropy_with_logits

from probgen.checks import check_int, one_of

LOG_ROOT_2PI = math.log(2 * math.pi) / 2


class FixedUnits(NamedTuple):
    """A map x = shift + scale * internal that the likelihood dictates. It has no Jacobian."""

    shift: float
    scale: float


class Likelihood(ABC):
    """The distribution of one cell."""

    name: str
    support: constraints.Constraint  # In the data's units.
    has_scale = False
    takes_noise = True  # Whether `smooth` does.
    units: FixedUnits | None = FixedUnits(0.0, 1.0)  # None: learned from the data.
    levels: int | None = None

    @abstractmethod
    def log_prob(self, x: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
        """Return the log density or log mass of each cell."""

    @abstractmethod
    def sample(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        """Return one draw of each cell."""

    def smooth(self, loc: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
        """Return a draw, before any rounding, as a continuous function of standard normal noise."""
        return loc + log_scale.exp() * noise

    @abstractmethod
    def mean(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        """Return the mean of each cell."""

    @abstractmethod
    def refusal(self, value: float) -> str:
        """Explain why a value outside the support is refused, and what to do instead."""

    def check(self, x: Tensor, *, training: bool) -> None:
        """Raise ValueError unless finite data, in its own units, can be scored or trained on."""
        if (value := first_outside(self.support, x)) is not None:
            raise ValueError(self.refusal(value))


class Gaussian(Likelihood):
    """N(loc, scale^2)."""

    name = "gaussian"
    support = constraints.real
    has_scale = True
    units = None

    def log_prob(self, x: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
        z = (x - loc) * (-log_scale).exp()
        return torch.addcmul(-LOG_ROOT_2PI - log_scale, z, z, value=-0.5)

    def sample(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        return self.smooth(loc, log_scale, torch.randn_like(loc))

    def mean(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        return loc

    def refusal(self, value: float) -> str:
        return f"A Gaussian likelihood needs real numbers, got {value:g}."


class Bernoulli(Likelihood):
    """1 with probability sigmoid(loc), otherwise 0."""

    name = "bernoulli"
    support: constraints.Constraint = constraints.boolean
    takes_noise = False

    def log_prob(self, x: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
        loc, x = torch.broadcast_tensors(loc, x)
        return -binary_cross_entropy_with_logits(loc, x, reduction="none")

    def sample(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        return loc.sigmoid().bernoulli()

    def mean(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        return loc.sigmoid()

    def refusal(self, value: float) -> str:
        return (
            f"A Bernoulli likelihood needs every value to be 0 or 1, got {value:g}. For grey "
            "values in [0, 1], binarise them (fit takes transform=torch.bernoulli), use "
            'likelihood="continuous_bernoulli", or use likelihood="cross_entropy", which is a '
            "training loss and no likelihood."
        )


class CrossEntropy(Bernoulli):
    """A Bernoulli that may be trained on grey values, but scores only 0 and 1.

    At a grey x, its formula is the expected log mass of a Bernoulli(x) draw. That is a fair
    training loss, but no density: over [0, 1] it integrates to a half at most.
    """

    name = "cross_entropy"
    support = constraints.unit_interval

    def check(self, x: Tensor, *, training: bool) -> None:
        super().check(x, training=training)
        if not training and (grey := first_outside(Bernoulli.support, x)) is not None:
            raise ValueError(
                f"Cross-entropy on grey values, such as {grey:g}, is a training loss and no "
                "likelihood, so there is no bound to report. Binarise the rows to score them, or "
                'fit a model with likelihood="continuous_bernoulli" or "discretized".'
            )

    def refusal(self, value: float) -> str:
        return _outside_unit_interval(self.name, value)


class ContinuousBernoulli(Likelihood):
    """The density on [0, 1] proportional to exp(loc * x) (Loaiza-Ganem and Cunningham, 2019).

    torch's own passes through clamped probabilities, and in float32 is no longer normalised
    beyond logits of 16, which black pixels soon reach. Each formula here is written for the
    rate |loc| and mirrored, with its series where it would cancel.
    """

    name = "continuous_bernoulli"
    support = constraints.unit_interval

    def log_prob(self, x: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
        near, rate = self._rate(loc)
        from_mode = torch.where(loc > 0, 1 - x, x)
        exact = (rate / -(-rate).expm1()).log() - rate * from_mode
        return torch.where(near, loc * (x - 0.5) - loc**2 / 24 + loc**4 / 2880, exact)

    def sample(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        return self._at(loc, torch.rand_like(loc))

    def smooth(self, loc: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
        chance = torch.special.ndtr(torch.where(loc > 0, -noise, noise).double())
        return self._at(loc.double(), chance).to(loc.dtype)

    @staticmethod
    def _at(loc: Tensor, chance: Tensor) -> Tensor:
        """Return the value that has this much of the mass between it and the mode."""
        rate = loc.abs().clamp(min=1e-12)
        from_mode = (-(chance * (-rate).expm1()).log1p() / rate).clamp(max=1)
        return torch.where(loc > 0, 1 - from_mode, from_mode)

    def mean(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        near, rate = self._rate(loc)
        from_mode = 1 / rate + (-rate).exp() / (-rate).expm1()
        exact = torch.where(loc > 0, 1 - from_mode, from_mode)
        return torch.where(near, 0.5 + loc / 12 - loc**3 / 720 + loc**5 / 30240, exact)

    def refusal(self, value: float) -> str:
        return _outside_unit_interval(self.name, value)

    @staticmethod
    def _rate(loc: Tensor) -> tuple[Tensor, Tensor]:
        """Return where the series serves, and |loc| kept away from zero for the other branch."""
        near = loc.abs() < 0.02
        return near, torch.where(near, 1, loc.abs())


class Discretized(Likelihood):
    """A Gaussian rounded to the nearest of the integers 0 ... levels - 1.

    Internally the levels are spread evenly over [-1, 1]. The two end bins take the tails.
    """

    name = "discretized"
    has_scale = True

    def __init__(self, levels: int) -> None:
        self.levels = check_int("levels", levels, 2, 65536)
        self.top = self.levels - 1
        self.support = constraints.integer_interval(0, self.top)
        self.units = FixedUnits(self.top / 2, self.top / 2)

    def log_prob(self, x: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
        # In float64: a narrow bin is a small difference of two CDFs.
        level, centre, scale = self._level(x.double()).round(), *self._moments(loc, log_scale)
        # Mirror each bin into the lower tail, where the log CDF keeps its digits however far
        # off the bin is. An end bin is mirrored so that its open side points down.
        mirror = (level == self.top) | ((level > centre) & (level > 0))
        offset = torch.where(mirror, centre - level, level - centre)
        log_upper = torch.special.log_ndtr((offset + 0.5) / scale)
        log_lower = torch.special.log_ndtr((offset - 0.5) / scale)
        gap = torch.where((level == 0) | (level == self.top), -math.inf, log_lower - log_upper)
        return (log_upper + (-gap.expm1()).log()).to(loc.dtype)

    def sample(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        level = self._level(self.smooth(loc, log_scale, torch.randn_like(loc)))
        return self._internal(level.round())

    def smooth(self, loc: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
        return super().smooth(loc, log_scale, noise).clamp(-1, 1)

    def mean(self, loc: Tensor, log_scale: Tensor) -> Tensor:
        centre, scale = self._moments(loc, log_scale)
        # A count's mean is the sum over k >= 1 of P(count >= k).
        level = torch.zeros_like(centre)
        for k in range(1, self.top + 1):
            level = level + torch.special.ndtr((centre - k + 0.5) / scale)
        return self._internal(level).to(loc.dtype)

    def refusal(self, value: float) -> str:
        return (
            f"A discretized likelihood with levels={self.levels} needs whole numbers from 0 to "
            f"{self.top}, got {value:g}. Pass the raw integer values, not rescaled ones, and set "
            "levels= to the number of values that a cell can take."
        )

    def _level(self, internal: Tensor) -> Tensor:
        return (internal + 1) * (self.top / 2)

    def _internal(self, level: Tensor) -> Tensor:
        return level / (self.top / 2) - 1

    def _moments(self, loc: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Gaussian's mean and scale, counted in levels."""
        return self._level(loc.double()), log_scale.double().exp() * (self.top / 2)


LIKELIHOODS: dict[str, type[Likelihood]] = {
    kind.name: kind
    for kind in (Gaussian, Bernoulli, ContinuousBernoulli, Discretized, CrossEntropy)
}


def by_name(name: str, levels: int | None = None) -> Likelihood:
    """Return the likelihood that a model's `likelihood=` and `levels=` ask for."""
    if one_of("likelihood", name, LIKELIHOODS) == Discretized.name:
        return Discretized(256 if levels is None else levels)
    if levels is not None:
        raise ValueError(f'levels= goes with likelihood="discretized", but likelihood is {name!r}.')
    return LIKELIHOODS[name]()


def first_outside(support: constraints.Constraint, x: Tensor) -> float | None:
    """Return the first of some finite values that lies outside an interval, or its integers."""
    if support is constraints.real:
        return None
    # Masks are slow, so they are made only for a piece that is known to hold a bad value.
    for piece in x.detach().reshape(-1).split(1 << 18):
        inside = support.check(torch.stack(piece.aminmax())).all()
        if not inside or (support.is_discrete and piece.frac().max() > 0):
            return float(piece[~support.check(piece)][0])
    return None


def _outside_unit_interval(name: str, value: float) -> str:
    return (
        f"likelihood={name!r} needs values from 0 to 1, got {value:g}. Rescale the data, or use "
        'likelihood="discretized" for integer images.'
    )
