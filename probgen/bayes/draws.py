"""What a sampler returns: unconstrained draws, the sites' values at them, and their diagnostics."""

from typing import NamedTuple

import torch

from probgen.bayes.diagnostics import Diagnostics, diagnose
from probgen.bayes.export.precision import stored
from probgen.bayes.kernels.state import State
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target

LOG_DENSITY = "the log density"
PER_CELL = 5e-8  # The nominal seconds of diagnosing one cell of one draw.


class Draws(NamedTuple):
    """Attributes:
    state: All the draws, one chain after another. Within a chain, neighbours may be alike.
    values, stats: Those of the latent and deterministic sites, and the sampler's own, with shape
        (chains, draws, ...).
    finished: Whether the sampler got past its warm-up or its tempering.
    separate: Whether some walkers never reached the places of the others.
    drifting: Whether SMC's population was still changing at the end.
    note: What the sampler did that a user should know.
    """

    state: State
    values: Values
    diagnostics: Diagnostics
    stats: Values
    finished: bool = True
    separate: bool = False
    drifting: bool = False
    note: str = ""

    @property
    def divergences(self) -> int:
        return int(self.stats["diverging"].sum())

    @property
    def mixed(self) -> bool:
        settled = self.finished and not self.separate and not self.drifting
        return settled and self.diagnostics.shortfall <= 1

    def shortfall(self, n: int, share: float) -> tuple[float, float]:
        """Return by what factors the effort is too small, for n draws in all.

        The first is to converge, and the second to make this share of the draws effective.
        """
        diagnostics = self.diagnostics
        needed, polish = diagnostics.shortfall, share * n / diagnostics.ess_bulk
        if diagnostics.hopeless(n):  # Too few draws were asked for: aim at what they can show.
            needed = max(min(polish / 2, 4), (diagnostics.r_hat - 1) * n / 100)
        return max(needed, 2.0 * (self.separate or self.drifting)), polish


def assess(target: Target, state: State, chains: int, stats: Values) -> Draws:
    """Run the model at each draw, and diagnose its sites. All tensors are chain after chain."""
    joint, names = target.joint, [s.name for s in target.program.of("latent", "deterministic")]

    def one(row: Values) -> Values:
        sites = joint.run(joint.split(row["u"]), row["codes"], joint.summaries).sites
        return {name: sites[name].value for name in names}

    rows = {"u": state.u, "codes": target.complete(state.u, state.codes)}
    flat = stored(target.batcher, one, rows, target.program.dtypes)
    stats = {"diverging": torch.zeros_like(state.log_p, dtype=torch.bool)} | stats
    values, stats = ({k: v.unflatten(0, (chains, -1)) for k, v in d.items()} for d in (flat, stats))
    target.work += PER_CELL * sum(v.numel() for v in values.values())
    diagnostics = diagnose(values | {LOG_DENSITY: state.log_p.view(chains, -1)})
    return Draws(state, values, diagnostics, stats)
