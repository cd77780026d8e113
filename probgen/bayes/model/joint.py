"""A program's log density, term by term, as a function of unconstrained latents.

The continuous latents make one vector u. The discrete ones make another of `codes`: a label's
index, or a count. All methods but `draw` and `recentre` take a single draw, and are to be mapped.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, OneHotCategorical

from probgen.bayes.model import centring, coordinates
from probgen.bayes.model.batching import Batcher, dummy_input
from probgen.bayes.model.densities import log_density
from probgen.bayes.model.program import Program
from probgen.bayes.model.rewrites import rewritten
from probgen.bayes.model.sites import Site
from probgen.bayes.model.tape import Values


class Run(NamedTuple):
    sites: dict[str, Site]
    x: Values  # Each continuous latent, unconstrained but not standardised.
    maps: dict[str, centring.Affine]


class Joint:
    """The map from u and the codes to the sites' values and terms.

    Attributes:
        shapes: Each latent's shape within u, or within the codes.
        levels: For each code, how many values it can take; 0 if that is not known or not finite.
        summaries: The pseudo-likelihood of `centring`, for each latent whose scale is a latent.
        local: The sites that come last in u, a group at a time, once `regroup` has been called.
    """

    def __init__(self, program: Program) -> None:
        self.program, latents = program, program.of("latent")
        if not latents:
            raise ValueError("The model has no latent site, so there is no posterior to draw.")
        self.device = latents[0].value.device
        self.discrete = [site for site in latents if site.discrete]
        self.continuous = [site for site in latents if not site.discrete]
        self.shapes = {site.name: coordinates.shape(site) for site in self.continuous}
        self.shapes |= {site.name: site.base.batch_shape for site in self.discrete}
        self.dim = sum(self.sizes(self.continuous))
        self.shared, self.local, self._order = self.continuous, list[Site](), None

        with rewritten(), torch.no_grad():
            others = [program.any_run() for _ in range(3)]
            self.summaries = {
                site.name: self.zeros(3, *self.shapes[site.name])
                for site in self.continuous
                if coordinates.has_sampler(site) and _varies(centring.prior_scale, site, others)
            }
            self._centres = {
                site.name: (not site.flat) * coordinates.draw(site).to(self.device)
                for site in self.continuous
                if not coordinates.has_sampler(site)
            }
            levels = [_levels(site, others).flatten() for site in self.discrete]
            self.levels = torch.cat([self.zeros(0), *levels])

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def sizes(self, sites: list[Site]) -> list[int]:
        return [self.shapes[site.name].numel() for site in sites]

    def regroup(self, groups: Tensor) -> Tensor:
        """Reorder u as the shared latents and then the groups. Returns the permutation.

        Args:
            groups: For each coordinate of u, its group, or -1. A site is all shared or all local.
        """
        by_site = groups.split(self.sizes(self.continuous))
        is_local = {
            site.name: site_groups[0] >= 0
            for site, site_groups in zip(self.continuous, by_site, strict=True)
        }
        self.local = [site for site in self.continuous if is_local[site.name]]
        self.shared = [site for site in self.continuous if not is_local[site.name]]
        self._order = groups[groups >= 0].argsort(stable=True).argsort()  # type: ignore[assignment]
        return groups.argsort(stable=True)

    def split(self, u: Tensor, local: Tensor | None = None) -> Values:
        """Cut u into sites. Its local part may come by itself, to be mapped over by itself."""
        if self._order is None:
            return self._split(u, self.shared)
        if local is None:
            u, local = u.split([self.dim - len(self._order), len(self._order)])
        return self._split(u, self.shared) | self._split(local[self._order], self.local)

    def run(self, free: Values, codes: Tensor, summaries: Values, offsets: Any = None) -> Run:
        """Run the model. `offsets` shift latents in every term but their own priors."""
        labels, x, maps = self._split(codes, self.discrete), dict(free), {}

        def choose(site: Site) -> Tensor | None:
            name = site.name
            if name in labels:
                return self._decoded(site, labels[name])
            if name not in free:
                return None
            if name in summaries:
                maps[name] = centring.standardiser(site, summaries[name])
                x[name] = maps[name].forward(free[name])
            shifted = offsets is not None and name in offsets
            return coordinates.constrain(site, x[name] + offsets[name] if shifted else x[name])

        return Run(self.program.run(choose), x, maps)

    def site_terms(self, run: Run) -> tuple[Values, Values]:
        """Return the terms of the latents' priors, and those of all the rest."""
        priors, rest = {}, {}
        for name, site in run.sites.items():
            if site.kind == "latent":
                log_prior = (
                    site.cell_log_probs()
                    if site.discrete
                    else coordinates.log_prior(site, run.x[name])
                )
                priors[name] = log_prior + run.maps[name].log_det if name in run.maps else log_prior
                if site.scaled:
                    rest[name] = site.terms() - site.cell_log_probs()
            elif site.kind != "deterministic":
                rest[name] = site.terms()
        return priors, rest

    def terms(self, free: Values, codes: Tensor, summaries: Values, offsets: Any = None) -> Values:
        """Return all "terms", the priors' first, and those of the "reference" that `draw` has."""
        run = self.run(free, codes, summaries, offsets)
        priors, rest = self.site_terms(run)
        reference = priors | {
            name: coordinates.log_reference(run.x[name], centre, priors[name].shape)
            for name, centre in self._centres.items()
        }
        return {
            "terms": self._joined([*priors.values(), *rest.values()]),
            "reference": self._joined(list(reference.values())),
        }

    def draw(self, batcher: Batcher, n: int) -> tuple[Tensor, Tensor]:
        """Return u and the codes for n draws of the prior, or the reference where it has none."""

        def per_draw(_: Values) -> Values:
            free = {}

            def choose(site: Site) -> Tensor | None:
                if site.kind != "latent" or site.discrete:
                    return None
                if site.name in self._centres:
                    x = coordinates.draw_reference(self._centres[site.name])
                else:
                    x = coordinates.draw(site)
                free[site.name] = self._standardised(site, x, self.summaries)
                return coordinates.constrain(site, x)

            sites = self.program.run(choose)
            codes = [_encoded(sites[site.name]) for site in self.discrete]
            return {"u": self._flat(free), "codes": self._joined(codes)}

        draws = batcher(per_draw, dummy_input(n), random=True)
        return draws["u"], draws["codes"]

    def recentre(self, batcher: Batcher, u: Tensor, codes: Tensor, summaries: Values) -> Tensor:
        """Return the same points as they are under other summaries."""

        def per_draw(row: Values) -> Values:
            sites, x, _ = self.run(self.split(row["u"]), row["codes"], self.summaries)
            free = {name: self._standardised(sites[name], x[name], summaries) for name in x}
            return {"u": self._flat(free)}

        return batcher(per_draw, {"u": u, "codes": codes})["u"]

    def _standardised(self, site: Site, x: Tensor, summaries: Values) -> Tensor:
        if site.name not in summaries:
            return x
        return centring.standardiser(site, summaries[site.name]).inverse(x)

    def _decoded(self, site: Site, codes: Tensor) -> Tensor:
        if isinstance(site.base, OneHotCategorical):
            codes = codes[..., None] == torch.arange(site.base.event_shape[0], device=self.device)
        return codes.to(self.program.sites[site.name].value.dtype)

    def _split(self, vector: Tensor, sites: list[Site]) -> Values:
        pairs = zip(sites, vector.split(self.sizes(sites)) if sites else (), strict=True)
        return {site.name: values.view(self.shapes[site.name]) for site, values in pairs}

    def _flat(self, free: Values) -> Tensor:
        tensors = [free[site.name] for site in self.shared]
        if self._order is not None:
            tensors.append(self._joined([free[s.name] for s in self.local])[self._order.argsort()])
        return self._joined(tensors)

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        flat = [tensor.flatten().to(self.device, torch.float64) for tensor in tensors]
        return torch.cat(flat) if flat else self.zeros(0)


def _varies(parameter: Any, site: Site, runs: list[dict[str, Site]]) -> bool:
    """Whether something about a site differs from one run of the model to another."""
    if (first := parameter(site)) is None:
        return False
    return any(not torch.equal(first, parameter(run[site.name])) for run in runs)


def _levels(site: Site, runs: list[dict[str, Site]]) -> Tensor:
    base, like = site.base, site.value.new_zeros(site.base.batch_shape, dtype=torch.float64)
    if isinstance(base, Categorical | OneHotCategorical):
        return like + base.param_shape[-1]
    if isinstance(base, Bernoulli):
        return like + 2
    if base.event_shape or not log_density(base, like - 1).isneginf().all():
        raise ValueError(
            f"The latent site {site.name!r} is a {type(base).__name__}. A discrete latent must be "
            "a label or a count from 0. If it should be observed, pass its data."
        )

    def upper_bound(site: Site) -> Tensor:
        return like + getattr(site.base.support, "upper_bound", math.inf)

    return (
        like if _varies(upper_bound, site, runs) else (upper_bound(site) + 1).nan_to_num(posinf=0)
    )


def _encoded(site: Site) -> Tensor:
    return site.value.argmax(-1) if isinstance(site.base, OneHotCategorical) else site.value
