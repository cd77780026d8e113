"""Running the walkers until their draws meet the standard, or the time is up.

A chain is one or more walkers, laid end to end. More walkers cost almost nothing while a call of
the density is mostly overhead, and each then needs fewer iterations.
"""

import math

import torch
from torch import Tensor

from probgen.bayes import planning
from probgen.bayes.budget import Budget
from probgen.bayes.draws import Draws, assess
from probgen.bayes.kernels.state import State
from probgen.bayes.mcmc import warmup
from probgen.bayes.mcmc.sampler import MAX_LEAPFROGS, Report, Sampler
from probgen.bayes.mcmc.search import search
from probgen.bayes.mcmc.warmup import APART, Unsuited
from probgen.bayes.mcmc.window import Window, disagreement
from probgen.bayes.target import Target

MAX_WALKERS = 64
MIN_KEPT = 48  # Of each walker, so that it can be compared with the others.
MAX_RETRIES = 6  # With shorter steps, after a divergence.
MAX_THINNING = 128
# The autocorrelation left between draws: usually, and where each iteration is costly.
FORGOTTEN, PASSABLE = 0.4, 0.65
# Chains that pass go on until this share of the draws is effective, if the work stays this small.
EFFECTIVE_SHARE, POLISH_WORK = 0.4, 60.0


def run(target: Target, chains: int, draws: int, budget: Budget, *, may_give_up: bool) -> Draws:
    """Return draws, which may not have converged.

    Raises:
        Unsuited: If `may_give_up`, and tempering is likely to do better.
    """
    with budget.keeping(budget.share(0.3)):
        sampler, restarted = search(target, _walkers(target, chains), budget)
        window = warmup.tune(sampler, budget, may_give_up=may_give_up)
    if window is None:
        return assess(target, sampler.state, chains, {})._replace(finished=False)
    planning.verify(target, window.u[-8:].flatten(0, 1), window.codes[-8:].flatten(0, 1))
    work = (
        warmup.run_until_converged(sampler, window, budget) * chains * draws / len(sampler.state.u)
    )
    if may_give_up and sampler.joint.needed > 2 * MAX_LEAPFROGS:
        raise Unsuited("HMC needed tiny steps, as it does where a density has jumps")
    thinning = _thinning(window, FORGOTTEN if work < POLISH_WORK else PASSABLE)
    del window
    found, retries = _sample(sampler, chains, draws, thinning, budget, may_give_up)
    notes = [f"{len(sampler.state.u)} walkers"]
    if restarted:
        notes.append(f"{restarted} restarted in the warm-up from places of negligible mass")
    if retries:
        notes.append(f"the step size was lowered {retries} times after divergences")
    return found._replace(note="; ".join(notes))


def _walkers(target: Target, chains: int) -> int:
    """Balance the warm-up, which each walker needs, against the overhead of the calls."""
    if target.marginal_batcher.looped:
        return chains
    best = math.sqrt(40 * (target.overhead + 1e-4) / target.per_row)
    if target.dim < 100:  # Enough starts to find the modes.
        best = max(best, min(32, 0.01 / target.per_row))
    return chains * max(1, round(min(best, MAX_WALKERS) / chains))


def _thinning(window: Window, aim: float) -> int:
    """Return after how many iterations the slowest latent's autocorrelation is down to this."""
    cells = torch.cat([window.u, window.codes, window.log_p[..., None]], 2)
    cells = cells - cells.mean((0, 1))
    lagged = ((cells[1:] * cells[:-1]).mean((0, 1)) / cells.square().mean((0, 1))).nan_to_num(0)
    return math.ceil(math.log(aim) / math.log(float(lagged.max().clamp(0.1, 0.8))))


class _History:
    """A fixed number of states, evenly spread over a run that may grow longer.

    Attributes:
        stale: How many of the first are to be replaced before any other.
    """

    def __init__(self, size: int, thinning: int) -> None:
        self.size, self.thinning, self.stale = size, thinning, 0
        self.kept, self._cursor = list[tuple[State, Report]](), 0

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
        whole = State(*(v.new_empty(len(v), len(self.kept), *v.shape[1:]) for v in first[:4]))
        for i, (state, report) in enumerate(self.kept):
            views = (into[:, i].copy_(v) for into, v in zip(whole[:4], state[:4], strict=True))
            self.kept[i] = State(*views), report
        return whole

    def add(self, state: State, report: Report) -> None:
        if len(self.kept) == self.size and self.stale:
            self.kept.pop(0)
            self.stale -= 1
        elif len(self.kept) == self.size:
            _, dropped = self.kept.pop(self._cursor)
            following, its = self.kept[self._cursor]
            its = its._replace(diverging=its.diverging | dropped.diverging)
            self.kept[self._cursor], self._cursor = (following, its), self._cursor + 1
            if self._cursor == self.size // 2:
                self.thinning, self._cursor = 2 * self.thinning, 0
        self.kept.append((state._replace(parts=state.parts[:, :0].clone(), gradient=None), report))


def _sample(
    sampler: Sampler, chains: int, draws: int, thinning: int, budget: Budget, may_give_up: bool
) -> tuple[Draws, int]:
    target, walkers = sampler.target, len(sampler.state.u)
    history = _History(max(MIN_KEPT, math.ceil(chains * draws / walkers)), thinning)
    retries, more, begun = 0, 0, target.work
    while True:
        budget.begin("sampling further" if more else "sampling", more + history.missing)
        while (more > 0 or history.missing) and not budget.expired:
            reports = [
                sampler.iterate() for _ in range(history.next_thinning) if not budget.expired
            ]
            if not reports:
                break
            more -= not history.missing
            diverging = torch.stack([report.diverging for report in reports]).any(0)
            history.add(sampler.state, reports[-1]._replace(diverging=diverging))
            budget.advance()
            if diverging.any() and retries < MAX_RETRIES * (1 + budget.timed):
                sampler.tighten(0.75)
                history.discard()
                retries, more, begun = retries + 1, 0, target.work
                budget.begin("sampling with shorter steps", history.missing)
        if not history.kept:
            return assess(target, sampler.state, chains, {})._replace(finished=False), retries
        found = _assessed(target, history, chains, draws)
        growth = _growth(found, chains * draws, target.work - begun, target.work, budget)
        if growth == 1 or (history.thinning >= MAX_THINNING and not budget.timed):
            return found, retries
        if may_give_up and found.separate and history.thinning >= 4 * thinning:
            raise Unsuited(APART)
        more = math.ceil(history.size / 2 * math.log2(growth))
        del found


def _assessed(target: Target, history: _History, chains: int, draws: int) -> Draws:
    whole = history.gathered()
    states, reports = zip(*history.kept, strict=True)
    per_chain = len(states) * len(states[0].u) // chains
    kept = min(draws, per_chain)
    places = torch.arange(kept) * per_chain // kept + per_chain * torch.arange(chains)[:, None]

    def laid_out(steps: Tensor) -> Tensor:
        rows = steps.flatten(0, 1)
        return rows if kept == per_chain else rows[places.flatten()]

    between = disagreement(whole.u[..., : target.start].transpose(0, 1), whole.log_p.T)
    state = State(*map(laid_out, whole[:4]))
    columns = zip(Report._fields, zip(*reports, strict=True), strict=True)
    stats = {name: laid_out(torch.stack(column, 1)) for name, column in columns}
    # A divergence at a draw that is left out is told at the one before it.
    counts = torch.stack([report.diverging for report in reports], 1).flatten().cumsum(0)
    counts = torch.cat([counts.new_zeros(1), counts])
    stats["diverging"] = counts[[*places.flatten().tolist(), -1]].diff() > 0
    found = assess(target, state, chains, stats)
    return found._replace(separate=between**2 > 1.02 + 12 / len(states))


def _growth(found: Draws, n: int, work: float, total: float, budget: Budget) -> float:
    """Return by what factor to lengthen the run, which has taken this much work. 1 is to stop."""
    needed, polish = found.shortfall(n, EFFECTIVE_SHARE)
    if needed > 1 and budget.allows(total + work * (needed - 1)):
        return min(4, max(1.5, needed))
    if polish > 1 and not budget.expired and total + work * (polish - 1) < POLISH_WORK:
        return min(4, max(1.5, polish))
    return 1
