"""Checking a user's noise schedule."""

import warnings
from typing import Any

import pyro
import torch
from torch import Tensor

from probgen.checks import check_int, positive
from probgen.maths.schedule import Schedule
from probgen.testing import strategies
from probgen.testing.exact import GaussianMixture
from probgen.testing.search import require, search

_STANDARD = GaussianMixture([1.0], [[0.0]], [[[1.0]]])


def check_schedule(
    schedule: Any,
    *,
    timesteps: Any = None,
    final_alpha_bar: float = 1e-4,
    examples: int = 50,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless a schedule is valid, reaches noise, and works in float32.

    Args:
        schedule: A Schedule or its betas, or a function from T to either.
        timesteps: For a function, the T to try: a number or a strategy. By default 1 to 4000.
        final_alpha_bar: The most of the signal's variance that may be left at step T.
    """
    positive("final_alpha_bar", final_alpha_bar)

    def check(T: int) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This schedule stops short")  # It fails below.
            built = schedule(check_int("timesteps", T)) if callable(schedule) else schedule
            built = built if isinstance(built, Schedule) else Schedule(built)
        require(built.timesteps == T, f"Asked for {T} steps, the schedule has {built.timesteps}.")
        alpha_bar = float(built.alpha_bar(T))
        require(
            alpha_bar <= final_alpha_bar,
            f"The schedule stops short of noise: its final alpha-bar is {alpha_bar:.3g}, above "
            f"{final_alpha_bar:g}, so samples would be biased. Make the betas larger.",
        )
        require(
            T < 4 or built.alpha_bar(T // 2) > 1e-12,
            "Over half of the steps come after the signal is gone. Are these alpha-bars "
            "rather than betas?",
        )
        _check_float32(built)

    if not callable(schedule):
        timesteps = schedule.timesteps if isinstance(schedule, Schedule) else len(schedule)
    elif timesteps is None:
        timesteps = strategies.timesteps(4000)
    search(check, "timesteps", timesteps, examples, seed)


def _check_float32(schedule: Schedule) -> None:
    """At every reverse step, score a state one standard deviation out, in both precisions."""
    t = torch.arange(1, schedule.timesteps + 1)

    def log_prob(dtype: torch.dtype) -> Tensor:
        with pyro.validation_enabled(False):
            p = _STANDARD.ddpm(schedule).to(dtype).reverse(torch.ones(len(t), 1), t)
            return p.log_prob(p.mean + p.stddev)

    single, double = log_prob(torch.float32), log_prob(torch.float64)
    off = ~((single - double).abs() <= 0.01)
    first = int(off.int().argmax())
    require(
        not off.any(),
        f"float32 loses step {first + 1}: a log density of {double[first]:.6g} comes out as "
        f"{single[first]:.6g}. Move its beta, {schedule.betas[first]:.3g}, away from 0 and 1.",
    )
