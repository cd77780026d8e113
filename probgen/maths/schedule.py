"""The forward process of a diffusion.

Steps count 1..T, and step 0 is the data. Step t keeps a share alpha_t = 1 - beta_t of the
signal's variance, and abar_t = alpha_1 ... alpha_t is the share left after t steps:

    x_t = sqrt(alpha_t) x_{t-1} + sqrt(beta_t) eps,    eps ~ N(0, I)

Everything is computed in float64 from log abar, and cast last.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from probgen.checks import check_int, positive
from probgen.maths.tensors import per_row

Step = int | float | Tensor

MAX_TIMESTEPS = 1_000_000
# Where the cosine and geometric schedules end: about where the usual linear one does. Any
# lower gains nothing, and the last steps would magnify a noise predictor's errors.
FINAL_ALPHA_BAR = 4e-5
# A chain that leaves more than this of the signal has not reached noise.
WARN_ALPHA_BAR = 1e-3


class Schedule:
    """The noise variances beta_1 ... beta_T, each strictly between 0 and 1.

    A schedule never changes, so several models, on any devices, can share one.
    """

    def __init__(self, betas: Tensor | np.ndarray | Sequence[float]) -> None:
        self._betas = _checked(betas)
        self._log_alpha = (-self._betas).log1p()
        total = self._log_alpha.cumsum(0)
        # What the running sum rounded away. Without it, a tiny beta that follows large ones
        # would lose its digits in log abar_t - log abar_s.
        lost = (self._log_alpha - total.diff(prepend=total.new_zeros(1))).cumsum(0)
        pad = torch.nn.functional.pad
        table = [pad(total, (1, 0)), pad(lost, (1, 0)), pad(self._log_alpha, (0, 1))]
        self._tables = {total.device: torch.stack(table, -1)}
        if (left := math.exp(total[-1])) > WARN_ALPHA_BAR:
            warnings.warn(
                f"This schedule stops short of noise: its final alpha-bar is {left:.3g}. The bound "
                "pays for that in its prior term, and samples will be biased. Use larger betas, "
                "more steps, or a named schedule such as Schedule.cosine(timesteps).",
                stacklevel=2,
            )

    @classmethod
    def linear(
        cls, timesteps: int = 1000, beta_min: float | None = None, beta_max: float | None = None
    ) -> Self:
        """Return 1000 evenly spaced betas from 1e-4 to 0.02, or their curve at another T.

        With neither end given, abar follows the same curve at any T, so the chain always
        reaches noise. Giving an end spaces the T betas evenly, whatever they reach.
        """
        T = check_int("timesteps", timesteps, most=MAX_TIMESTEPS)
        if T != 1000 and beta_min is None and beta_max is None:
            t = torch.from_numpy(np.linspace(0, 1000, T + 1))
            return cls(-cls.linear()._log_ratio(t[:-1], t[1:]).expm1())
        first = 1e-4 if beta_min is None else positive("beta_min", beta_min)
        last = 0.02 if beta_max is None else positive("beta_max", beta_max)
        return cls(np.linspace(first, last, T) if T > 1 else [last])

    @classmethod
    def geometric(
        cls, timesteps: int = 1000, beta_min: float | None = None, beta_max: float | None = None
    ) -> Self:
        """Return betas in a constant ratio, by default from 0.1 / T up to what reaches noise."""
        T = check_int("timesteps", timesteps, most=MAX_TIMESTEPS)
        first = 0.1 / T if beta_min is None else positive("beta_min", beta_min)

        def ending_at(last: float) -> np.ndarray:
            return np.geomspace(first, last, T) if T > 1 else np.array([last])

        if beta_max is not None:
            return cls(ending_at(positive("beta_max", beta_max)))
        low, high = 0.0, 1.0
        for _ in range(50):  # Bisection: abar_T falls as the last beta grows.
            middle = (low + high) / 2
            reaches = np.prod(1 - ending_at(middle)) <= FINAL_ALPHA_BAR
            low, high = (low, middle) if reaches else (middle, high)
        return cls(ending_at(high))

    @classmethod
    def cosine(cls, timesteps: int = 1000) -> Self:
        """Return abar_t proportional to cos^2((t / T + 0.008) / 1.008 * pi / 2).

        That curve (Nichol and Dhariwal, 2021) ends on beta_T = 1, so the last betas are
        capped, at the level that ends the chain on abar_T = 4e-5.
        """
        T = check_int("timesteps", timesteps, most=MAX_TIMESTEPS)
        curve = 2 * np.log(np.cos((np.arange(T) / T + 0.008) / 1.008 * np.pi / 2))
        log_abar = curve - curve[0]
        # Leaving the curve at step t, the remaining T - t steps share what is left to lose.
        cap = np.min((math.log(FINAL_ALPHA_BAR) - log_abar) / (T - np.arange(T)))
        return cls(-np.expm1(np.maximum(np.diff(log_abar, append=-np.inf), cap)))

    @property
    def betas(self) -> Tensor:
        """beta_1 ... beta_T, shape (T,), in float64."""
        return self._betas.clone()

    @property
    def timesteps(self) -> int:
        """T, the number of steps."""
        return len(self._betas)

    def __repr__(self) -> str:
        first, last = self._betas[0], self._betas[-1]
        return f"Schedule({self.timesteps} steps, beta {first:.3g} to {last:.3g})"

    def alpha_bar(self, t: Step) -> Tensor:
        """Return abar_t in float64: 1 at t = 0, and log-linear between whole steps."""
        return self.log_alpha_bar(t).exp()

    def log_alpha_bar(self, t: Step) -> Tensor:
        """Return log abar_t, which keeps its digits where abar_t is nearly 0 or 1."""
        total, rest = self._lookup(self.steps(t))
        return total + rest

    def transition(
        self, x_s: Tensor, s_step: Step, t: Step, *, event_dim: int | None = None
    ) -> Distribution:
        """Return q(x_t | x_s) = N(sqrt(r) x_s, (1 - r) I), with r = abar_t / abar_s.

        Args:
            x_s: The earlier state, shape (*batch, *event). At s_step = 0 it is the data.
            s_step, t: Steps with 0 <= s_step < t <= T, shape () or (*batch,).
            event_dim: How many trailing dims make one row. By default, all that follow the
                steps' dims, or all but the first if the steps are scalars.
        """
        x_s = _floats(x_s)
        s, t = self._ordered(s_step, t, x_s.device)
        n = _event_dim(x_s, t, event_dim)
        weight, variance = self.transition_weights(s, t)
        return Normal(per_row(weight, x_s, n) * x_s, per_row(variance.sqrt(), x_s, n)).to_event(n)

    def bridge(
        self, x_t: Tensor, x_0: Tensor, s_step: Step, t: Step, *, event_dim: int | None = None
    ) -> Distribution:
        """Return q(x_s | x_t, x_0), the forward chain pinned at both ends.

        It needs 0 < s_step < t <= T. Shapes are as in `transition`.
        """
        dtype = torch.promote_types(_floats(x_t).dtype, _floats(x_0).dtype)
        x_t, x_0 = torch.broadcast_tensors(*(torch.as_tensor(x, dtype=dtype) for x in (x_t, x_0)))
        s, t = self._ordered(s_step, t, x_t.device)
        if (s == 0).any():
            raise ValueError(
                "bridge got s_step=0, where q(x_s | x_t, x_0) is a point mass at x_0 and has no "
                "density. Start at s_step=1, and score the last step with the decoder p(x_0 | x_1)."
            )
        n = _event_dim(x_t, t, event_dim)
        weight_t, weight_0, variance = self.bridge_weights(s, t)
        mean = per_row(weight_t, x_t, n) * x_t + per_row(weight_0, x_0, n) * x_0
        return Normal(mean, per_row(variance.sqrt(), mean, n)).to_event(n)

    def transition_weights(self, s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight of x_s in the mean of q(x_t | x_s), and its variance."""
        log_r = self._log_ratio(s, t)
        return (log_r / 2).exp(), -log_r.expm1()

    def bridge_weights(self, s: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights of x_t and x_0 in the mean of q(x_s | x_t, x_0), and its variance.

        With a = abar_s and r = abar_t / abar_s (Ho et al. 2020, eq. 7, if s = t - 1):

            mean = (sqrt(r) (1 - a) x_t + sqrt(a) (1 - r) x_0) / (1 - a r)
            var  = (1 - a) (1 - r) / (1 - a r)
        """
        zero = torch.zeros_like(t)
        root_a, noise_s = self.transition_weights(zero, s)
        root_r, added = self.transition_weights(s, t)
        _, noise_t = self.transition_weights(zero, t)
        return root_r * noise_s / noise_t, root_a * added / noise_t, noise_s * added / noise_t

    def steps(self, t: Step, least: int = 0, device: torch.device | None = None) -> Tensor:
        """Return t as a float64 tensor, or raise ValueError unless least <= t <= T."""
        if device is None:
            device = t.device if isinstance(t, Tensor) else self._betas.device
        t = torch.as_tensor(t, dtype=torch.float64, device=device)
        if (bad := ~((least <= t) & (t <= self.timesteps))).any():
            raise ValueError(
                f"Got step {t[bad][0]:g}, but this needs steps from {least} to {self.timesteps}. "
                f"Step 0 is the data and step {self.timesteps} is the noise."
            )
        return t

    def _ordered(self, start: Step, end: Step, device: torch.device) -> tuple[Tensor, Tensor]:
        s, t = torch.broadcast_tensors(self.steps(start, 0, device), self.steps(end, 0, device))
        if (bad := s >= t).any():
            raise ValueError(
                f"s_step must come before t, got s_step={s[bad][0]:g} and t={t[bad][0]:g}. "
                "Pass the less noisy step as s_step."
            )
        return s, t

    def _lookup(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return log abar_t as a large part and a small one."""
        if t.device not in self._tables:
            self._tables[t.device] = self._tables[self._betas.device].to(t.device)
        below = t.long()
        total, lost, slope = self._tables[t.device][below].unbind(-1)
        return total, lost + (t - below) * slope

    def _log_ratio(self, s: Tensor, t: Tensor) -> Tensor:
        """Return log(abar_t / abar_s)."""
        (total_s, rest_s), (total_t, rest_t) = self._lookup(s), self._lookup(t)
        return (total_t - total_s) + (rest_t - rest_s)


def _checked(values: Any) -> Tensor:
    betas = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach().clone()
    if betas.ndim != 1 or not 1 <= len(betas) <= MAX_TIMESTEPS:
        raise ValueError(
            f"betas must hold one number per step, 1 to {MAX_TIMESTEPS:,} of them, got shape "
            f"{tuple(betas.shape)}. For a ready-made schedule use Schedule.cosine(timesteps)."
        )
    if (bad := ~((betas > 0) & (betas < 1))).any():
        t = int(bad.nonzero()[0])
        raise ValueError(
            f"Every beta must lie strictly between 0 and 1, but step {t + 1} has {betas[t]:g}: "
            "0 adds no noise, and 1 leaves no signal. Change it, or use a named schedule such as "
            "Schedule.cosine(timesteps)."
        )
    return betas


def _floats(x: Any) -> Tensor:
    x = x if isinstance(x, Tensor) else torch.as_tensor(x)
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def _event_dim(x: Tensor, t: Tensor, given: int | None) -> int:
    rows_first = 1 if x.ndim > 1 else 0
    n = x.ndim - max(t.ndim, rows_first) if given is None else given
    batch = x.shape[: x.ndim - n]
    pairs = zip(reversed(t.shape), reversed(batch), strict=False)
    if not 0 <= n <= x.ndim or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(
            f"Steps of shape {tuple(t.shape)} do not fit states of shape {tuple(x.shape)}. Give "
            "one step, or one per row, and event_dim= if rows are not along the first dim."
        )
    return n
