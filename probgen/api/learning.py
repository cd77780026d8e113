"""`learn`: fitting the families that suit some data, and keeping the best."""

import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
lazy from pandas import DataFrame

from probgen.api.base import Family
from probgen.api.blueprint import Blueprint
from probgen.api.ddpm import DDPM
from probgen.api.fitting import fit
from probgen.api.mixture import Mixture
from probgen.api.vae import VAE
from probgen.chains.base_mixture import suits_mixture
from probgen.checks import positive
from probgen.data.design import read_weights
from probgen.runtime.chunks import take
from probgen.runtime.devices import choose_device
from probgen.runtime.signals import interruptible
from probgen.seeding import seeded
from probgen.tabular.sample import Sample, shuffle
from probgen.training import by_em
from probgen.training.history import History
from probgen.training.sources import ArraySource, Source

MIN_ROWS = 10
NETWORK_ROWS = 500  # On a table of fewer, no network is tried, and a fifth is held out.
# Rows on which a mixture is scored, a network, and a network that was dropped.
MIXTURE_SCORED, NETWORK_SCORED, DROPPED_SCORED = 4096, 256, 32
MIN_JUDGED = 10  # Independent held-out rows or groups, for one candidate to displace another.
# A network is dropped if this many more doublings of its steps, each gaining as much as the last,
# would not put it ahead by a margin that is worth its slower scores and draws.
DOUBLINGS, MARGIN = 3, 0.02
MIN_STEPS, ROWS_PER_STEP = 300, 20  # Before that is asked.
PROBATION, PROBATION_SCORED = 4, 64  # After that many times as long, and on so many rows.
TRAINING_SHARE = 0.7  # Of the time left. The rest is for scoring.


class Candidate(NamedTuple):
    model: Family
    scores: Tensor  # Of the first held-out rows.
    dropped: bool = False
    note: str = ""


@interruptible()
def learn(
    data: Any,
    context: Any = None,
    *,
    weights: Any = None,
    groups: Any = None,
    types: Any = None,
    likelihood: str | None = None,
    levels: int | None = None,
    max_seconds: float | None = None,
    device: Any = None,
    progress: bool = True,
    seed: int | None = None,
) -> Family:
    """Fit the families that suit the data, and return the one that does best on held-out rows.

    A table gets a `Mixture`, and from 500 rows on a `DDPM` and a `VAE` too. Other data get those
    two. A network is dropped once it is unlikely to win, and has to win by two standard errors.
    The result's `selection` shows how each did. Ctrl-C while a network trains returns the best
    model so far.

    Args:
        data, context, types, likelihood, levels: As in `from_data`.
        weights, groups, device, progress: As in `fit`.
        max_seconds: About how long all the training may take.
    """
    limit = math.inf if max_seconds is None else positive("max_seconds", max_seconds)
    deadline = (started := time.monotonic()) + limit
    data, context, weights, groups = _weighted_rows(data, context, weights, groups)
    plan = Blueprint.of(data, context, types, {"likelihood": likelihood, "levels": levels}, groups)
    if progress and plan.table is not None:
        tqdm.write(str(plan.table), sys.stderr)
    with seeded(seed):
        contest = _Contest(plan, data, context, {"weights": weights, "groups": groups})
        if contest.tabular:
            contest.enter_mixture("Mixture", time.monotonic() + limit / 3)
            contest.enter_mixture("Gaussian", math.inf, single=True)
        # Before its first step, a network takes about as long as the mixture did.
        needed = 1.5 * (time.monotonic() - started) if contest.tabular else 0
        for turn, family in enumerate(networks := contest.networks()):
            seconds = TRAINING_SHARE * (deadline - time.monotonic()) / (len(networks) - turn)
            if (seconds > needed or not contest.candidates) and not contest.interrupted:
                contest.enter_network(family, seconds, device, progress)
            else:
                contest.skipped.append(family.family)
        name = contest.winner()
        model = contest.candidates[name].model
        if not model.recipe.objectives and time.monotonic() < deadline and not contest.interrupted:
            contest.refit(model, deadline)
    model.selection = contest.table(name)
    if progress:
        tqdm.write(model.selection.round(3).to_string(), sys.stderr)
    return model.to(choose_device(model, device, 0))


class _Contest:
    """Candidates that share their columns' types, and the rows that are held out from them all."""

    def __init__(self, plan: Blueprint, data: Any, context: Any, design: dict[str, Any]) -> None:
        self.plan, self.data, self.context, self.design = plan, data, context, design
        self.candidates: dict[str, Candidate] = {}
        self.interrupted, self.skipped = False, list[str]()
        reader = plan.build(VAE, width=1)
        self.tabular = reader.codec.learns_units and suits_mixture(reader.codec, reader.contexts)
        self.source = self._open(reader)
        self.share = 0.2 if self.tabular and self.source.rows < NETWORK_ROWS else None
        held = self.source.split(self.share)[1]
        if held is None or self.source.rows < MIN_ROWS:
            raise ValueError(
                f"learn cannot hold out rows to choose by: there are fewer than {MIN_ROWS}, or "
                "they are all of one group. Build a Mixture with from_data, and fit that."
            )
        sample, given = held.sample(MIXTURE_SCORED)
        order = shuffle(len(sample.x))
        self.held, self.given = sample.take(order), take(given, order)

    def networks(self) -> list[type[Family]]:
        if self.tabular:
            return [DDPM, VAE] if self.share is None else []
        diffuses = self.plan.options.get("likelihood", "gaussian") in ("gaussian", "discretized")
        return [VAE, DDPM] if diffuses and not self.source.gaps else [VAE]

    def enter_mixture(self, name: str, deadline: float, **options: Any) -> None:
        model = self.plan.build(Mixture, **options)
        model.history = by_em.fit(
            model.recipe, self._open(model), deadline, designed=False, share=self.share
        )
        self.candidates[name] = Candidate(model, self._score(model, MIXTURE_SCORED))

    def refit(self, model: Family, deadline: float) -> None:
        """Give a mixture the held-out rows too, unless there is no time to do as well as before."""
        before = {name: v.clone() for name, v in model.state_dict().items()}
        if (
            by_em.fit(model.recipe, self._open(model), deadline, designed=False).stopped
            != "converged"
        ):
            model.load_state_dict(before)

    def enter_network(
        self, family: type[Family], seconds: float, device: Any, progress: bool
    ) -> None:
        deadline, model = time.monotonic() + seconds, self.plan.build(family)
        model.fit_codecs(self.data, self.context, self.design["groups"], deadline)
        means = {
            name: self._over(c.scores)[0] for name, c in self.candidates.items() if not c.dropped
        }
        target = max(means.values(), default=-math.inf) + MARGIN * model.codec.dim**0.5
        first = max(MIN_STEPS, self.source.rows / ROWS_PER_STEP) if self.tabular else math.inf
        train = partial(self._train, model, deadline, device, progress)

        def hopeless(history: History) -> bool:
            if history.steps < first:
                return False
            checks = zip(history.checked_at, history.validation_loss, strict=True)
            earlier = min((v for step, v in checks if 2 * step <= history.steps), default=math.inf)
            best = min(history.validation_loss)
            # A diffusion's bound is loose, but at its first check it is just the mixture.
            zero = means["Mixture"] + history.validation_loss[0] if family is DDPM else 0
            return zero - best + DOUBLINGS * (earlier - best) < target

        # A diffusion's bound also gains by evening out its density within intervals, which adds no
        # mass to them. So it is scored once on the way, and goes on only if it is really ahead.
        probation = PROBATION * first if family is DDPM and model.codec.has_intervals else math.inf
        history = train(lambda history: hopeless(history) or history.steps >= probation)
        steps, scores = history.steps, None
        if history.stopped == "stop" and not hopeless(history):
            scores = self._score(model, PROBATION_SCORED)
            if self._over(scores)[0] > target:
                history, scores = train(lambda _: False), None
                steps += history.steps
        dropped = history.stopped == "stop"
        if scores is None:
            scores = self._score(
                model, DROPPED_SCORED if dropped or self.interrupted else NETWORK_SCORED
            )
        notes = {"stop": "dropped", "max_seconds": "out of time"}
        note = "interrupted" if self.interrupted else notes.get(history.stopped)
        note = f"{note} at step {steps}" if note else ""
        self.candidates[model.family] = Candidate(model, scores, dropped, note)

    def _train(
        self,
        model: Family,
        deadline: float,
        device: Any,
        progress: bool,
        stop: Callable[[History], bool],
    ) -> History:
        def watch(history: History) -> bool:
            bar.update(history.steps - bar.n)
            return stop(history)

        seconds = None if deadline == math.inf else max(1e-3, deadline - time.monotonic())
        options: dict[str, Any] = {"max_seconds": seconds, "stop": watch, "device": device}
        options |= self.design
        try:
            with tqdm(desc=model.family, unit=" steps", disable=not progress) as bar:
                return fit(
                    model, self.data, self.context, progress=False, distributed=False, **options
                )
        except KeyboardInterrupt:
            if model.history is None or model.history.best_loss == math.inf:
                raise
            self.interrupted = True
            return model.history

    def winner(self) -> str:
        """Candidates come simplest first, and a later one has to win by two standard errors."""
        best, *others = (name for name, entry in self.candidates.items() if not entry.dropped)
        for name in others:
            scores = [self.candidates[key].scores for key in (name, best)]
            n = min(map(len, scores))
            gain, error = _estimate(self.held, scores[0][:n] - scores[1][:n])
            if gain > 2 * error and len(self.held.groups[:n].unique()) >= MIN_JUDGED:
                best = name
        return best

    def table(self, winner: str) -> DataFrame:
        gaussian = self.candidates["Gaussian"].scores if self.tabular else math.nan
        rows: dict[str, list[Any]] = {}
        for name, (_, scores, _, note) in self.candidates.items():
            row = (*self._over(scores), *self._over(scores, gaussian))
            rows[name] = [*row, "; ".join(filter(None, ["chosen" * (name == winner), note]))]
        columns = ["log_likelihood", "stderr", "over_gaussian", "over_gaussian_stderr", "note"]
        if max(row[0] for row in rows.values()) > rows[winner][0]:
            rows[winner][-1] += "; no other is clearly better"
        order = sorted(rows, key=lambda name: (name != winner, -rows[name][0])) + self.skipped
        rows |= {name: [*[math.nan] * 4, "not tried, for lack of time"] for name in self.skipped}
        return DataFrame([rows[name] for name in order], order, columns)

    def _open(self, model: Family) -> Source:
        return ArraySource(model, self.data, self.context, None, "data", **self.design)

    def _score(self, model: Family, rows: int) -> Tensor:
        some = slice(rows)
        return model.log_likelihood(self.held.x[some], take(self.given, some)).value.double().cpu()

    def _over(self, scores: Tensor, zero: Tensor | float = 0) -> tuple[float, float]:
        """Return the mean gain over some other scores, and its error.

        A candidate that was scored on fewer rows goes by its difference from the first.
        """
        first = next(iter(self.candidates.values())).scores
        if len(scores) == len(first):
            return _estimate(self.held, scores - zero)
        mean, error = _estimate(self.held, first - zero)
        gain, paired_error = _estimate(self.held, scores - first[: len(scores)])
        return mean + gain, math.hypot(error, paired_error)


def _weighted_rows(data: Any, context: Any, weights: Any, groups: Any) -> tuple[Any, ...]:
    """Drop the rows of no weight, before they have any say in the columns' types."""
    if weights is None or (kept := read_weights(weights, data, len(data)) > 0).all():
        return data, context, weights, groups

    def rows(values: Any) -> Any:
        if not np.ndim(values) or len(values) != len(kept):  # None, or one context for all.
            return values
        return (np.asarray(values) if isinstance(values, list | tuple) else values)[kept]

    return tuple(map(rows, (data, context, weights, groups)))


def _estimate(held: Sample, values: Tensor) -> tuple[float, float]:
    """Return the weighted mean of the first rows' values, and its cluster-robust standard error."""
    held = held.take(slice(len(values)))
    mean, (groups, which) = held.mean(values), held.groups.unique(return_inverse=True)
    influence = held.weights * (values - mean) / held.weights.sum()
    totals = torch.zeros_like(groups, dtype=influence.dtype).index_add(0, which, influence)
    variance = float(totals.square().sum()) * len(groups) / (len(groups) - 1 or math.nan)
    return float(mean), math.sqrt(variance)
