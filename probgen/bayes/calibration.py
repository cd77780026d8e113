"""Simulation-based calibration (Talts et al., 2018).

If data are simulated from a draw of the prior, that draw's rank among the draws of a correct
posterior is uniform.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import kstest
from tqdm.auto import tqdm

from probgen.bayes.budget import Budget
from probgen.bayes.export.simulation import batcher_of, simulate, why_no_prior_draws
from probgen.bayes.inference import infer
from probgen.bayes.model.program import seeded_program
from probgen.bayes.model.tape import Values
from probgen.bayes.planning import plan
from probgen.checks import check_int

ALPHA = 0.01
CHAINS = 2
# A posterior that ignored the data would pass on every other quantity (Modrak et al., 2023).
LIKELIHOOD = "log_likelihood"


@dataclass(frozen=True)
class Calibration:
    """The outcome of `check_calibration`.

    Attributes:
        ranks: For each site, and for "log_likelihood", the fraction of posterior draws below the
            true value, with shape (simulations, *the site's shape). They should be uniform.
        table: For each of them, the coverage of its central 50% and 90% intervals, and the
            p-value of its least uniform cell, Bonferroni-adjusted for the number of cells.
        unconverged: The number of simulations in which the chains did not converge.
    """

    ranks: dict[str, np.ndarray]
    table: pd.DataFrame
    unconverged: int

    @property
    def p_value(self) -> float:
        """The smallest p-value in `table`, Bonferroni-adjusted for the number of its rows."""
        return min(1.0, len(self.table) * float(self.table["p_value"].min()))

    @property
    def passed(self) -> bool:
        """Whether `p_value` is 0.01 or more. A correct posterior fails at most 1% of the time."""
        return self.p_value >= ALPHA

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
    simulations, draws = check_int("simulations", simulations, 5), check_int("draws", draws, 20)
    with seeded_program(model, args, model_kwargs, seed) as program:
        if reason := why_no_prior_draws(program):
            raise ValueError(
                f"Calibration needs draws of the prior, but {reason}. Use proper priors, and write "
                "factors as observed sites."
            )
        if not (observed := program.of("observed")):
            raise ValueError("The model has no observed site. Pass data of the shape to simulate.")
        batcher, kinds = batcher_of(program), ("latent", "deterministic", "observed")
        simulated = simulate(program, batcher, {}, simulations, kinds)
        # A learned prior is judged by its rows, and not by their noise as well.
        names = [
            s.name
            for s in program.of("latent", "deterministic")
            if not s.infer.keys() & {"noise_of", "latent_of"}
        ]

        def with_likelihood(draws: Values) -> Values:
            def per_draw(row: Values) -> Values:
                sites = program.run(lambda site: row.get(site.name))
                return {
                    LIKELIHOOD: torch.stack([sites[s.name].terms().sum() for s in observed]).sum()
                }

            return draws | batcher(
                per_draw, {site.name: draws[site.name] for site in program.of("latent")}
            )

        simulated_ranks, unconverged = [], 0
        for i in tqdm(range(simulations), "calibration", disable=not progress):
            truth = {name: values[i : i + 1] for name, values in simulated.items()}
            program.data = {site.name: truth[site.name][0] for site in observed}
            result = infer(plan(program), "auto", CHAINS, draws, Budget()).draws
            unconverged += result.shortfall(CHAINS * draws, 0)[0] > 1 or result.divergences > 0
            drawn = {name: values.flatten(0, 1) for name, values in result.values.items()}
            simulated_ranks.append(
                _ranks(with_likelihood(truth), with_likelihood(drawn), [*names, LIKELIHOOD])
            )
    ranks = {name: np.stack([run[name] for run in simulated_ranks]) for name in simulated_ranks[0]}
    return Calibration(ranks, _uniformity_table(ranks), unconverged)


def _uniformity_table(ranks: dict[str, np.ndarray]) -> pd.DataFrame:
    """Test ranks for uniformity by Kolmogorov-Smirnov: as they are for bias, folded for scale."""
    rows = {}
    for name, values in ranks.items():
        cells = values.reshape(len(values), -1)
        folded = np.abs(2 * cells - 1)
        p_values = kstest(np.hstack([cells, folded]), "uniform", axis=0).pvalue
        rows[name] = (
            (folded < 0.5).mean(),
            (folded < 0.9).mean(),
            min(1, p_values.min() * len(p_values)),
        )
    return pd.DataFrame.from_dict(rows, "index", columns=["covered_50", "covered_90", "p_value"])


def _ranks(truth: Values, drawn: Values, names: list[str]) -> dict[str, np.ndarray]:
    """Return fractional ranks, randomised within their step and over ties so as to be uniform."""
    ranks = {}
    for name in names:
        draws, value = drawn[name], truth[name][0]
        below, ties = (draws < value).sum(0), (draws == value).sum(0)
        rank = below + (ties + 1) * torch.rand(value.shape, device=value.device)
        ranks[name] = (rank / (len(draws) + 1)).cpu().numpy()
    return ranks
