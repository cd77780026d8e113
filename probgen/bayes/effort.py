"""Running SMC again, with more particles and more moves, until its chains agree."""

import math
import time
from typing import NamedTuple

from tqdm.auto import tqdm

from probgen.bayes.density import Density
from probgen.bayes.diagnostics import Agreement, agreement
from probgen.bayes.program import Values
from probgen.bayes.smc.tempering import Effort, Runs, temper

# In `cost`'s unit of work, of which two CPU cores do about 7e8 in a second.
FIRST_WORK = 2e10  # The first round is sized for this much, or EVALUATIONS of each particle.
POLISH_WORK = 3e10  # Chains that agree are improved up to this much in all,
ROUGH_WORK = 1.5e11  # or up to this while they fall short of the aims below by half or more.
MOST_WORK = 4e11  # Those that do not agree are improved while a round takes no more than this.
EVALUATIONS = 100
LEAST_PARTICLES = 32
MOST_NUMBERS = 1 << 25  # In the whole population.
MOST_ROUNDS = 5

# Chains agree if their log evidences have a standard deviation under this, besides R-hat and ESS.
EVIDENCE_SPREAD = 3.0
# They are polished until the mean log evidence is this good, and the draws nearly independent.
EVIDENCE_ERROR = 0.03
EFFECTIVE_SHARE = 0.75


class Result(NamedTuple):
    runs: Runs
    values: Values  # Of the latent and deterministic sites, with shape (chains, draws, ...).
    agreement: Agreement
    effort: Effort

    @property
    def evidence_error(self) -> float:
        """The error of the chains' mean log evidence: their scatter, and what they all may miss."""
        found = self.runs.log_evidence
        variance = float(found.var()) if len(found) > 1 else 0.0
        return math.sqrt(max(variance, self.runs.least_variance) / len(found) + self.runs.lag**2)

    def faults(self) -> list[str]:
        """Return the reasons not to trust the draws."""
        (chains, draws), (r_hat, ess, worst, cells) = self.runs.likelihood.shape, self.agreement
        found = [] if self.runs.finished else ["the run was cut short"]
        # Few draws of many cells exceed the usual 1.01 by chance, however well they mix.
        if not r_hat <= max(
            1.01, 1 + (2 * chains + 4 * math.log(cells + 1)) / (chains * draws / 2)
        ):
            found.append(f"R-hat is {r_hat:.3f} for {worst!r}")
        if not ess >= chains * min(100, draws / 5):
            found.append(f"the least effective sample size is {ess:.0f}")
        if (spread := self.evidence_error * math.sqrt(chains)) > EVIDENCE_SPREAD:
            found.append(f"the chains' log evidences differ by about {spread:.1f}")
        return found

    def shortfall(self) -> float:
        """Return by what factor the effort falls short of a polished answer."""
        n, (_, ess, _, cells) = self.runs.likelihood.numel(), self.agreement
        # The least of many estimates is too low, by about this much.
        ess *= 1 + 4 * math.sqrt(2 * math.log(cells + 1) / n)
        error = max(EVIDENCE_ERROR, 2 / math.sqrt(n))
        return max(EFFECTIVE_SHARE * n / ess, (self.evidence_error / error) ** 2)


def settle(density: Density, chains: int, draws: int, deadline: float, progress: bool) -> Result:
    """Return the last round's result. Only a deadline makes it depend on the clock."""
    affordable = FIRST_WORK / (EVALUATIONS * chains * density.width)
    if deadline < math.inf:
        affordable = min(affordable, _timely(density, deadline) / chains)
    # Once there are enough particles, more moves are worth more than more of them.
    patience = 1 + (affordable > 1000)
    effort = Effort(
        int(max(LEAST_PARTICLES, min(affordable / patience, 4 * max(draws, 64)))), patience
    )
    result, begun = None, density.work
    with tqdm(desc="posterior", unit=" stages", disable=not progress, mininterval=0.5) as bar:

        def report(beta: float) -> None:
            bar.set_postfix_str(f"{effort.particles} particles a chain, beta {beta:.2g}", False)
            bar.update()

        for _ in range(MOST_ROUNDS):
            work, started = density.work, time.monotonic()
            runs = temper(density, chains, draws, effort, deadline, report)
            work, seconds = density.work - work, time.monotonic() - started
            if result is not None and not runs.finished:
                break
            if not density.verify(runs.u.flatten(0, 1)):
                return settle(density, chains, draws, deadline, progress)
            result = _judged(density, runs, effort)
            faulty, shortfall = bool(result.faults()), result.shortfall()
            if not faulty and shortfall <= 1:
                break
            polish = (ROUGH_WORK if shortfall > 2 else POLISH_WORK) - (density.work - begun)
            room = min(
                (MOST_WORK if faulty else polish) / work,
                0.8 * (deadline - time.monotonic()) / seconds,
            )
            patience = effort.patience + (room >= 3)
            growth = min(
                max(2, 1.3 * shortfall),
                8,
                room * effort.patience / patience,
                MOST_NUMBERS / (chains * effort.particles * density.dim),
            )
            if growth < 1.5 or (not faulty and room < max(2, shortfall / 2)):  # Too little to gain.
                break
            effort = Effort(int(growth * effort.particles), patience)
    assert result is not None
    return result


def _judged(density: Density, runs: Runs, effort: Effort) -> Result:
    flat = density.values(runs.u.flatten(0, 1))
    values = {name: v.unflatten(0, runs.likelihood.shape) for name, v in flat.items()}
    judged = {"the log-likelihood": runs.likelihood} | values
    return Result(runs, values, agreement(judged), effort)


def _timely(density: Density, deadline: float) -> float:
    """Return how many particles leave time for a first round several times over."""
    u = density.draw(4 * LEAST_PARTICLES)
    started = time.monotonic()
    density.evaluate(u)
    now = time.monotonic()
    return len(u) * (deadline - now) / (8 * EVALUATIONS * (now - started + 1e-9))
