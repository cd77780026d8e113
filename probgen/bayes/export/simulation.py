"""Ancestral sampling of a model's sites: from its prior, or given draws of its latents."""

import torch
from torch import Tensor

from probgen.bayes.export.precision import map_downcast
from probgen.bayes.model.batching import Batcher, dummy_input
from probgen.bayes.model.program import Program
from probgen.bayes.model.rewrites import rewritten
from probgen.bayes.model.sites import Site
from probgen.bayes.model.tape import Values

MAX_CELLS, MAX_CHUNK = 1 << 19, 2048


def batcher_of(program: Program) -> Batcher:
    """Return a batcher for a program that no sampler has run."""
    with rewritten(), torch.no_grad():
        runs = [program.any_run() for _ in range(2)]
    values = {
        s.name: torch.stack([run[s.name].value for run in runs]) for s in program.of("latent")
    }

    def per_draw(row: Values) -> Values:
        sites = program.run(lambda site: row.get(site.name))
        return {
            n: s.value if s.kind == "deterministic" else s.cell_log_probs()
            for n, s in sites.items()
        }

    batcher, cells = Batcher(), sum(site.value.numel() for site in program.sites.values())
    with torch.no_grad():
        batcher.choose(per_draw, values | dummy_input(2))
    batcher.chunk = max(1, min(MAX_CHUNK, MAX_CELLS // (1 + cells)))
    return batcher


def simulate(
    program: Program,
    batcher: Batcher,
    given: Values,
    n: int,
    kinds: tuple[str, ...],
    *,
    scored: bool = False,
) -> Values:
    """Draw all sites but those given, observed ones too, and return those of these kinds.

    Args:
        scored: Also return the log density of each replicate, under "/" and its site's name.
    """
    drawable = {site.name for site in program.of("observed") if _can_draw(site)}
    names = [s.name for s in program.of(*kinds) if s.kind != "observed" or s.name in drawable]

    def per_draw(row: Values) -> Values:
        sites = program.run(lambda s: _replicate(s) if s.name in drawable else row.get(s.name))
        values = {name: sites[name].value for name in names}
        return values | {
            f"/{name}": sites[name].cell_log_probs().sum() for name in drawable if scored
        }

    if not names:
        return {}
    return map_downcast(batcher, per_draw, given | dummy_input(n), program.dtypes, random=True)


def why_no_prior_draws(program: Program) -> str:
    """Return the reason why running the model forwards would not draw from its prior, if any."""
    for site in program.of("latent", "factor"):
        if site.kind == "factor":
            return f"the factor {site.name!r} cannot be simulated"
        if site.flat or site.scaled or not _can_draw(site):
            return f"the prior of {site.name!r} cannot be drawn from"
    return ""


def _replicate(site: Site) -> Tensor:
    dist, shape = site.base, site.cell_shape
    with site.naming_errors():
        return (dist if shape == dist.batch_shape else dist.expand(shape)).sample()


def _can_draw(site: Site) -> bool:
    try:
        with rewritten():
            _replicate(site)
    except NotImplementedError, AssertionError:  # The second is a DiscreteHMM with no duration.
        return False
    except ValueError:  # At these values of the latents, which may be far from the posterior.
        pass
    return True
