"""Simulation-based calibration (Talts et al., 2018).

If data are simulated from a draw of the prior, that draw is as likely to hold any rank among the
draws of a right posterior as any other.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import kstest
from tqdm.auto import tqdm

from probgen.bayes import groups
from probgen.bayes.density import Density
from probgen.bayes.effort import settle
from probgen.bayes.program import Values, seeded_program
from probgen.checks import whole

LEVEL = 0.01
CHAINS = 2
# A posterior that ignored the data would pass on every other quantity (Modrak et al., 2023).
LIKELIHOOD = "log_likelihood"


@dataclass(frozen=True)
class Calibration:
    """The outcome of `check_calibration`.

    Attributes:
        ranks: For each site, and for "log_likelihood", the share of the posterior draws below the
            true value, with shape (simulations, *the site's shape). They should be uniform.
        table: For each of them, how often its central 50% and 90% intervals held the truth, and
            the p-value of its least uniform cell, adjusted for the number of cells.
        unconverged: The number of simulations in which the chains did not agree.
    """

    ranks: dict[str, np.ndarray]
    table: pd.DataFrame
    unconverged: int

    @property
    def p_value(self) -> float:
        """That of all the tests together."""
        return min(1.0, len(self.table) * float(self.table["p_value"].min()))

    @property
    def passed(self) -> bool:
        """Whether `p_value` is 0.01 or more. A right posterior fails at most once in a hundred."""
        return self.p_value >= LEVEL

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        runs = f"{len(self.ranks[LIKELIHOOD])} simulations, {self.unconverged} unconverged"
        return f"Calibration {verdict} (p = {self.p_value:.2g}; {runs})\n{self.table.round(3)}"


def check_calibration(
    model: Callable[..., Any],
    *args: Any,
    simulations: int = 100,
    draws: int = 100,
    model_kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
    seed: int | None = None,
) -> Calibration:
    """Test whether `posterior` is right for `model(*args)`, on data simulated from the model.

    The observations among the arguments give only their shapes. This tests the inference, and says
    nothing of whether the model suits real data.

    Args:
        simulations: How many data sets to simulate. Each takes a small run of `posterior`.
        draws: How many to take from each of its two chains.
    """
    simulations, draws = whole("simulations", simulations, 5), whole("draws", draws, 20)
    with seeded_program(model, args, model_kwargs, seed) as program:
        if factors := program.of("factor"):
            raise ValueError(
                f"The factor {factors[0].name!r} cannot be simulated. Write it as an observed site."
            )
        if not (observed := program.of("observed")):
            raise ValueError("The model has no observed site. Pass data of the shape to simulate.")
        density = Density(program)
        simulated = groups.simulate(density.batcher, {}, torch.Size([simulations]))["value"]
        # A learned prior is judged by its rows, and not by their noise as well.
        names = [s.name for s in program.of("latent", "deterministic") if "noise_of" not in s.infer]
        found, unconverged = [], 0
        for i in tqdm(range(simulations), "calibration", disable=not progress):
            truth = {name: values[i] for name, values in simulated.items()}
            program.data = {site.name: truth[site.name] for site in observed}
            result = settle(density, CHAINS, draws, inf, progress=False)
            unconverged += bool(result.faults())
            sites = program.run(lambda site, truth=truth: truth[site.name])  # type: ignore[misc]
            truth[LIKELIHOOD] = sum(sites[site.name].log_prob() for site in observed)  # type: ignore[assignment]
            drawn = result.values | {LIKELIHOOD: result.runs.likelihood}
            found.append(_ranks(truth, drawn, [*names, LIKELIHOOD]))
    ranks = {name: np.stack([one[name] for one in found]) for name in found[0]}
    return Calibration(ranks, judge(ranks), unconverged)


def judge(ranks: dict[str, np.ndarray]) -> pd.DataFrame:
    """Test ranks for a shift, and folded about their middle, for a wrong spread."""
    rows = {}
    for name, values in ranks.items():
        cells = values.reshape(len(values), -1)
        folded = np.abs(2 * cells - 1)
        chances = kstest(np.hstack([cells, folded]), "uniform", axis=0).pvalue
        rows[name] = (
            (folded < 0.5).mean(),
            (folded < 0.9).mean(),
            min(1, chances.min() * len(chances)),
        )
    return pd.DataFrame.from_dict(rows, "index", columns=["covered_50", "covered_90", "p_value"])


def _ranks(truth: Values, drawn: Values, names: list[str]) -> dict[str, np.ndarray]:
    """Return ranks from 0 to 1, spread at random over their step and over any ties."""
    found = {}
    for name in names:
        draws, value = drawn[name].flatten(0, 1), truth[name]
        below, ties = (draws < value).sum(0), (draws == value).sum(0)
        rank = below + (ties + 1) * torch.rand(value.shape, device=value.device)
        found[name] = (rank / (len(draws) + 1)).cpu().numpy()
    return found
