"""Running the walkers until their draws pass the R-hat and ESS checks, or the time is up.

A chain is one or more walkers, laid end to end. More walkers cost almost nothing while a call of
the density is mostly overhead, and each then needs fewer iterations.
"""

import math

import torch
from torch import Tensor

from probgen.bayes import planning
from probgen.bayes.budget import Budget
from probgen.bayes.draws import Draws, assess, thinning_indices
from probgen.bayes.kernels.state import State
from probgen.bayes.mcmc import warmup
from probgen.bayes.mcmc.sampler import MAX_LEAPFROGS, Sampler, SampleStats
from probgen.bayes.mcmc.typical_set import find_typical_set
from probgen.bayes.mcmc.warmup import SEPARATE_MODES, HMCUnsuitable
from probgen.bayes.mcmc.window import Window, max_r_hat
from probgen.bayes.target import Target

MAX_WALKERS = 64
MIN_KEPT = 48  # Draws of each walker, so that R-hat can compare the walkers.
MAX_RETRIES = 6  # With a smaller step size, after a divergence.
MAX_THINNING = 128
# The autocorrelation that thinning aims at: by default, and where iterations are costly.
AUTOCORRELATION, COSTLY_AUTOCORRELATION = 0.4, 0.65
# Converged chains go on until ESS / draws reaches this, if the total work stays below that.
TARGET_RELATIVE_ESS, MAX_ESS_WORK = 0.4, 60.0


def run(target: Target, chains: int, draws: int, budget: Budget, *, allow_fallback: bool) -> Draws:
    """Return draws, which may not have converged.

    Raises:
        HMCUnsuitable: If `allow_fallback`, and tempering is likely to do better.
    """
    with budget.reserving(budget.time_fraction(0.3)):
        sampler, restarted = find_typical_set(target, _n_walkers(target, chains), budget)
        window = warmup.tune(sampler, budget, allow_fallback=allow_fallback)
    if window is None:
        return assess(target, sampler.state, chains, {})._replace(finished=False)
    planning.verify(target, window.u[-8:].flatten(0, 1), window.codes[-8:].flatten(0, 1))
    work = warmup.adapt_step_sizes(sampler, window, budget) * chains * draws / len(sampler.state.u)
    if allow_fallback and sampler.joint.n_leapfrogs > 2 * MAX_LEAPFROGS:
        raise HMCUnsuitable("HMC needed tiny steps, as it does where a density has jumps")
    thinning = _thinning(window, AUTOCORRELATION if work < MAX_ESS_WORK else COSTLY_AUTOCORRELATION)
    del window
    result, retries = _sample(sampler, chains, draws, thinning, budget, allow_fallback)
    notes = [f"{len(sampler.state.u)} walkers"]
    if restarted:
        notes.append(f"{restarted} restarted in the warm-up from places of negligible mass")
    if retries:
        times = "once" if retries == 1 else f"{retries} times"
        notes.append(f"the step size was lowered {times} after divergences")
    return result._replace(note="; ".join(notes))


def _n_walkers(target: Target, chains: int) -> int:
    """Balance the warm-up, which each walker needs, against the overhead of the calls."""
    if target.marginal_batcher.looped:
        return chains
    n = math.sqrt(40 * (target.overhead + 1e-4) / target.per_row)
    if target.dim < 100:  # Enough starts to find the modes.
        n = max(n, min(32, 0.01 / target.per_row))
    return chains * max(1, round(min(n, MAX_WALKERS) / chains))


def _thinning(window: Window, autocorrelation: float) -> int:
    """Return the thinning that brings the largest autocorrelation down to this, as in an AR(1)."""
    cells = torch.cat([window.u, window.codes, window.log_p[..., None]], 2)
    cells = cells - cells.mean((0, 1))
    lag_1 = ((cells[1:] * cells[:-1]).mean((0, 1)) / cells.square().mean((0, 1))).nan_to_num(0)
    return math.ceil(math.log(autocorrelation) / math.log(float(lag_1.max().clamp(0.1, 0.8))))


class _ThinnedTrace:
    """A fixed number of states, evenly thinned over a run that may grow longer.

    Attributes:
        stale: How many of the first are to be replaced before any other.
    """

    def __init__(self, size: int, thinning: int) -> None:
        self.size, self.thinning, self.stale = size, thinning, 0
        self.kept, self._cursor = list[tuple[State, SampleStats]](), 0

    @property
    def missing(self) -> int:
        return self.size - len(self.kept) + self.stale

    @property
    def next_thinning(self) -> int:
        return self.thinning if self.missing else 2 * self.thinning

    def discard(self) -> None:
        self.stale, self._cursor = len(self.kept), 0

    def gathered(self) -> State:
        """Return the states with shape (walkers, size, ...), and keep only views of those."""
        first = self.kept[0][0]
        stacked = State(*(v.new_empty(len(v), len(self.kept), *v.shape[1:]) for v in first[:4]))
        for i, (state, report) in enumerate(self.kept):
            views = (into[:, i].copy_(v) for into, v in zip(stacked[:4], state[:4], strict=True))
            self.kept[i] = State(*views), report
        return stacked

    def add(self, state: State, report: SampleStats) -> None:
        if len(self.kept) == self.size and self.stale:
            self.kept.pop(0)
            self.stale -= 1
        elif len(self.kept) == self.size:
            _, dropped = self.kept.pop(self._cursor)
            next_state, next_report = self.kept[self._cursor]
            next_report = next_report._replace(diverging=next_report.diverging | dropped.diverging)
            self.kept[self._cursor], self._cursor = (next_state, next_report), self._cursor + 1
            if self._cursor == self.size // 2:
                self.thinning, self._cursor = 2 * self.thinning, 0
        self.kept.append((state.for_storage(), report))


def _sample(
    sampler: Sampler, chains: int, draws: int, thinning: int, budget: Budget, allow_fallback: bool
) -> tuple[Draws, int]:
    target, walkers = sampler.target, len(sampler.state.u)
    history = _ThinnedTrace(max(MIN_KEPT, math.ceil(chains * draws / walkers)), thinning)
    retries, n_more, start_work = 0, 0, target.work
    while True:
        budget.begin("sampling further" if n_more else "sampling", n_more + history.missing)
        while (n_more > 0 or history.missing) and not budget.expired:
            reports = [
                sampler.iterate() for _ in range(history.next_thinning) if not budget.expired
            ]
            if not reports:
                break
            n_more -= not history.missing
            diverging = torch.stack([report.diverging for report in reports]).any(0)
            history.add(sampler.state, reports[-1]._replace(diverging=diverging))
            budget.advance()
            if diverging.any() and retries < MAX_RETRIES * (1 + budget.timed):
                sampler.reduce_step_size(0.75)
                history.discard()
                retries, n_more, start_work = retries + 1, 0, target.work
                budget.begin("sampling with shorter steps", history.missing)
        if not history.kept:
            return assess(target, sampler.state, chains, {})._replace(finished=False), retries
        result = _assessed(target, history, chains, draws)
        growth = _growth(result, chains * draws, target.work - start_work, target.work, budget)
        if growth == 1 or (history.thinning >= MAX_THINNING and not budget.timed):
            return result, retries
        if allow_fallback and result.separate_modes and history.thinning >= 4 * thinning:
            raise HMCUnsuitable(SEPARATE_MODES)
        n_more = math.ceil(history.size / 2 * math.log2(growth))
        del result


def _assessed(target: Target, history: _ThinnedTrace, chains: int, draws: int) -> Draws:
    stacked = history.gathered()
    states, reports = zip(*history.kept, strict=True)
    per_chain = len(states) * len(states[0].u) // chains
    indices = thinning_indices(chains, per_chain, draws)

    def select(steps: Tensor) -> Tensor:
        rows = steps.flatten(0, 1)
        return rows if per_chain <= draws else rows[indices]

    r_hat = max_r_hat(stacked.u[..., : target.group_start].transpose(0, 1), stacked.log_p.T)
    state = State(*map(select, stacked[:4]))
    columns = zip(SampleStats._fields, zip(*reports, strict=True), strict=True)
    stats = {name: select(torch.stack(column, 1)) for name, column in columns}
    # A divergence at a draw that is thinned out is reported at the kept draw before it.
    counts = torch.stack([report.diverging for report in reports], 1).flatten().cumsum(0)
    counts = torch.cat([counts.new_zeros(1), counts])
    stats["diverging"] = counts[[*indices.tolist(), -1]].diff() > 0
    result = assess(target, state, chains, stats)
    return result._replace(separate_modes=r_hat**2 > 1.02 + 12 / len(states))


def _growth(draws: Draws, n: int, work: float, total: float, budget: Budget) -> float:
    """Return by what factor to lengthen the run, which has taken this much work. 1 is to stop."""
    convergence_factor, ess_factor = draws.shortfall(n, TARGET_RELATIVE_ESS)
    if convergence_factor > 1 and budget.allows(total + work * (convergence_factor - 1)):
        return min(4, max(1.5, convergence_factor))
    if ess_factor > 1 and not budget.expired and total + work * (ess_factor - 1) < MAX_ESS_WORK:
        return min(4, max(1.5, ess_factor))
    return 1
