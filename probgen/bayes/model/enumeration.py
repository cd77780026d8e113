"""Marginalising discrete latents exactly by enumeration, and drawing them afterwards.

The latents fall into clusters that share no term: one for each row, say, or a single one. The model
is run once for each configuration of a cluster, with all clusters set to it at once. Unlike Pyro's
enumeration, that asks nothing of how the model broadcasts.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from probgen.bayes.model.densities import log_sum_exp
from probgen.bayes.model.structure import Groups
from probgen.bayes.model.tape import Values

MAX_CONFIGURATIONS = 1024


class Enumeration:
    """Turns the terms of the joint density into those of the marginal one.

    Attributes:
        codes: Those of each run, shape (configurations, cells).
        kept: The terms that depend on no discrete latent. One for each cluster follows them.
        mapped: Whether `vmap` makes the runs. A loop lets the model branch on a label.
    """

    def __init__(self, clusters: Groups, levels: Tensor) -> None:
        self.clusters, self.mapped = clusters, True
        cells = clusters.members.argsort(stable=True).view(clusters.count, -1)
        ranges = [torch.arange(int(top)).to(levels) for top in levels[cells].amax(0)]
        table = torch.cartesian_prod(*ranges).view(-1, 1, len(ranges))
        self.possible = (table < levels[cells]).all(-1)
        self.codes = levels.new_empty(len(table), len(levels))
        self.codes[:, cells] = table.minimum(levels[cells] - 1)
        self.kept = (clusters.owners < 0).nonzero()[:, 0]

    @staticmethod
    def affordable(clusters: Groups, levels: Tensor) -> bool:
        if (clusters.members < 0).any() or (levels == 0).any():
            return False
        cells = clusters.members.argsort(stable=True).view(clusters.count, -1)
        return float(levels[cells].amax(0).prod()) <= MAX_CONFIGURATIONS

    def __call__(self, terms: Callable[[Tensor], Values]) -> Values:
        """Return the marginal "terms" and "reference", and the "logits" of the configurations."""
        runs, marginal = self.runs(terms), {}
        for name in ("reference", "terms"):
            logits = self.clusters.sum(runs[name])[:, 1:]
            marginal["logits"] = logits = torch.where(self.possible, logits, -math.inf)
            kept = runs[name][0][self.kept[self.kept < runs[name].shape[1]]]
            marginal[name] = torch.cat([kept, log_sum_exp(logits)])
        return marginal

    def runs(self, terms: Callable[[Tensor], Values]) -> Values:
        """Return the terms at each configuration."""
        if self.mapped:
            return torch.vmap(terms)(self.codes)
        outputs = [terms(codes) for codes in self.codes]
        return {name: torch.stack([run[name] for run in outputs]) for name in outputs[0]}

    def draw(self, logits: Tensor) -> Tensor:
        """Draw codes, given logits of shape (draws, configurations, clusters)."""
        gumbel = -(-torch.rand_like(logits).log()).log()
        chosen = (logits + gumbel).argmax(1)[:, self.clusters.members]
        return self.codes.gather(0, chosen)

    def marginal_indices(self) -> Tensor:
        """Return, for each term of the joint density, the marginal term that it goes into."""
        indices = len(self.kept) + self.clusters.owners
        indices[self.kept] = torch.arange(len(self.kept), device=indices.device)
        return indices
