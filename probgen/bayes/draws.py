"""What a sampler returns: unconstrained draws, the sites' values at them, and their diagnostics."""

from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.diagnostics import Diagnostics, diagnose
from probgen.bayes.export.precision import map_downcast
from probgen.bayes.kernels.state import State
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target

LOG_DENSITY = "the log density"
PER_CELL = 5e-8  # The nominal seconds of diagnosing one cell of one draw.


class Draws(NamedTuple):
    """A sampler's output.

    Attributes:
        state: All the draws, one chain after another. They are autocorrelated within a chain.
        values, stats: The latent and deterministic sites, and the sampler's statistics, with
            shape (chains, draws, ...).
        finished: Whether the sampler completed its warm-up or its tempering.
        separate_modes: Whether some walkers never reached the modes that others were in.
        drifting: Whether SMC's population had not become stationary by the end.
        note: What the sampler did that a user should know.
    """

    state: State
    values: Values
    diagnostics: Diagnostics
    stats: Values
    finished: bool = True
    separate_modes: bool = False
    drifting: bool = False
    note: str = ""

    @property
    def divergences(self) -> int:
        return int(self.stats["diverging"].sum())

    @property
    def mixed(self) -> bool:
        stationary = self.finished and not self.separate_modes and not self.drifting
        return stationary and self.diagnostics.shortfall <= 1

    def shortfall(self, n: int, relative_ess: float) -> tuple[float, float]:
        """Return by what factors a run with n draws in all is too short.

        The first is to pass the convergence checks, and the second to reach this ESS / n.
        """
        diagnostics = self.diagnostics
        convergence_factor = diagnostics.shortfall
        ess_factor = relative_ess * n / diagnostics.ess_bulk
        if diagnostics.too_few_draws(n):  # Aim only at what so few draws can show.
            convergence_factor = max(min(ess_factor / 2, 4), (diagnostics.r_hat - 1) * n / 100)
        return max(convergence_factor, 2.0 * (self.separate_modes or self.drifting)), ess_factor


def thinning_indices(chains: int, length: int, draws: int) -> Tensor:
    """Index up to `draws` evenly spaced rows of each chain, for chains laid end to end."""
    kept = min(draws, length)
    return (torch.arange(kept) * length // kept + length * torch.arange(chains)[:, None]).flatten()


def assess(target: Target, state: State, chains: int, stats: Values) -> Draws:
    """Run the model at each draw, and diagnose its sites. Tensors hold one chain after another."""
    joint, names = target.joint, [s.name for s in target.program.of("latent", "deterministic")]

    def per_draw(row: Values) -> Values:
        sites = joint.run(joint.split(row["u"]), row["codes"], joint.summaries).sites
        return {name: sites[name].value for name in names}

    rows = {"u": state.u, "codes": target.complete(state.u, state.codes)}
    flat = map_downcast(target.batcher, per_draw, rows, target.program.dtypes)
    stats = {"diverging": torch.zeros_like(state.log_p, dtype=torch.bool)} | stats
    values, stats = ({k: v.unflatten(0, (chains, -1)) for k, v in d.items()} for d in (flat, stats))
    target.work += PER_CELL * sum(v.numel() for v in values.values())
    diagnostics = diagnose(values | {LOG_DENSITY: state.log_p.view(chains, -1)})
    return Draws(state, values, diagnostics, stats)
