"""A program's log density as a function of one flat, unconstrained vector."""

import math

import torch
from torch import Tensor

from probgen.algorithms.chunks import pieces
from probgen.bayes.batching import Batcher
from probgen.bayes.cost import Counter
from probgen.bayes.logs import unconstrained
from probgen.bayes.program import Program, Values
from probgen.bayes.sites import Site
from probgen.bayes.smc.particles import Particles, Target

MOST_NUMBERS = 1 << 27  # Held at once, for a backward pass.
CHECKED = 4


class Density(Target):
    """The prior is what running the model draws from, and the likelihood is all the rest."""

    def __init__(self, program: Program) -> None:
        self.program, self.batcher = program, Batcher(program)
        self.latents = program.of("latent")
        if not self.latents:
            raise ValueError("The model has no latent site, so there is no posterior to draw.")
        self.shapes = {site.name: _free_shape(site) for site in self.latents}
        self.dim = sum(shape.numel() for shape in self.shapes.values())
        self.device = self.latents[0].value.device
        self.work, self.width, self.overhead, self.differentiable = 0.0, 0.0, 0.0, True
        u = self.draw(CHECKED)
        self.verify(u)
        self._measure(u)

    def draw(self, n: int) -> Tensor:
        def one(values: Values, generated: Values | None) -> Values:
            free = dict(values)

            def choose(site: Site) -> Tensor | None:
                if site.kind == "latent" and (law := unconstrained(site.base)) is not None:
                    free[site.name] = law.sample()
                    return site.transform(free[site.name].to(self.program.sites[site.name].value))
                return values.get(site.name)

            sites = self.program.run(choose, generated)
            for name in self.shapes.keys() - free.keys():
                free[name] = sites[name].transform.inv(sites[name].value)
            return {"u": torch.cat([free[name].flatten().double() for name in self.shapes])}

        with torch.no_grad():
            return self.batcher(one, {}, n, random=True)["u"]

    def evaluate(self, u: Tensor, beta: float | None = None) -> Particles:
        parts = []
        for rows in pieces(len(u), self.batcher.chunk):
            with torch.set_grad_enabled(beta is not None):
                some = u[rows].detach().requires_grad_(beta is not None)
                found = self.batcher.once(self._terms, self._split(some), len(some), random=False)
                prior, likelihood = found["prior"], found["likelihood"]
                parts.append([prior.detach(), likelihood.detach()])
                if beta is not None:
                    (gradient,) = torch.autograd.grad((prior + beta * likelihood).sum(), some)
                    parts[-1].append(gradient.nan_to_num(0, 0, 0))
            self.work += (self.overhead + len(some) * self.width) * (0.4 if beta is None else 1)
        prior, likelihood, *gradients = map(torch.cat, zip(*parts, strict=True))
        impossible = ~(prior + likelihood).isfinite()
        prior, likelihood = (
            prior.masked_fill(impossible, 0),
            likelihood.masked_fill(impossible, -math.inf),
        )
        return Particles(u, prior, likelihood, *gradients)

    def values(self, u: Tensor) -> Values:
        """Return the latent and deterministic sites' values at each row of u."""

        def one(free: Values, generated: Values | None) -> Values:
            sites = self._run(free, generated)
            return {s.name: sites[s.name].value for s in self.program.of("latent", "deterministic")}

        with torch.no_grad():
            return self.batcher(one, self._split(u), len(u), random=False)

    def verify(self, u: Tensor) -> bool:
        """Hold the batched density to plain runs at a few rows, and slow down until it agrees.

        Returns whether it agreed at once.
        """
        u, way = _few(u), self.batcher.way

        def plain() -> Tensor:
            found = [self._terms(self._split(row), None) for row in u]
            return torch.stack([torch.stack(list(one.values())) for one in found])

        def batched() -> Tensor:
            found = self.batcher(self._terms, self._split(u), len(u), random=False)
            return torch.stack(list(found.values()), 1)

        with torch.no_grad():
            expected = plain()
            if not torch.allclose(expected, plain(), equal_nan=True):
                raise ValueError(
                    "The model's density differs between two runs on the same latents. Draw every "
                    "random number with pyro.sample, and put any dropout in eval mode."
                )
            while not torch.allclose(batched(), expected, 1e-3, 1e-2, equal_nan=True):
                if self.batcher.way == "looped":
                    break
                self.batcher.slow_down()
        return way == self.batcher.way

    def validate(self, u: Tensor) -> None:
        """Have Pyro check the distributions' parameters at a few rows."""
        for row in _few(u):
            self._run(self._split(row), None, validate=True)

    def explain(self, u: Tensor) -> str:
        def one(free: Values, generated: Values | None) -> Values:
            sites = self._run(free, generated).values()
            return {site.name: site.log_prob() for site in sites if site.kind != "deterministic"}

        with torch.no_grad():
            terms = self.batcher(one, self._split(u), len(u), random=False)
        name = min(terms, key=lambda name: int(terms[name].isfinite().sum()))
        return (
            f"The density at the site {name!r} is zero or undefined at all, or nearly all, draws "
            "of the prior. Check that its values lie in its distribution's support, and that its "
            "parameters are valid, such as a scale above zero."
        )

    def _split(self, u: Tensor) -> Values:
        parts = u.split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            site.name: part.reshape(u.shape[:-1] + self.shapes[site.name]).to(site.value)
            for site, part in zip(self.latents, parts, strict=True)
        }

    def _run(self, free: Values, generated: Values | None, **options: bool) -> dict[str, Site]:
        def choose(site: Site) -> Tensor | None:
            return site.transform(free[site.name]) if site.kind == "latent" else None

        return self.program.run(choose, generated, **options)

    def _terms(self, free: Values, generated: Values | None) -> Values:
        prior = likelihood = torch.zeros((), dtype=torch.float64, device=self.device)
        for name, site in self._run(free, generated).items():
            if site.kind == "latent":
                # A latent behind poutine.mask keeps its prior, as obs_mask= needs.
                prior = prior + _free_density(site, free[name])
                if site.mask is None and (isinstance(site.scale, Tensor) or site.scale != 1):
                    likelihood = likelihood + site.log_prob() - site.fn.log_prob(site.value).sum()
            elif site.kind != "deterministic":
                likelihood = likelihood + site.log_prob()
        return {"prior": prior, "likelihood": likelihood}

    def _measure(self, u: Tensor) -> None:
        """Find out whether there is a gradient, and what one evaluation costs."""
        try:
            self.evaluate(u, 1.0)
        except RuntimeError:  # As from numpy() on a latent.
            self.differentiable = False
        free = self._split(u[0].clone().requires_grad_(self.differentiable))
        with torch.enable_grad():
            with Counter(by_gradient=self.differentiable) as priors:
                pairs = self.program.generators.items()
                generated = {name: make(free[name], context) for name, (make, context) in pairs}
            with Counter(by_gradient=self.differentiable) as rest:
                self._terms(free, generated)
        self.width = priors.numbers + rest.numbers + 100 * self.dim  # The last is the moves' own
        self.overhead = priors.python + rest.python
        # Enough to hide Python's cost. Any more only falls out of the cache.
        self.batcher.chunk = max(1, int(min(MOST_NUMBERS, 16 * self.overhead) // self.width))
        if self.batcher.way == "looped":
            self.width += rest.python
            self.batcher.chunk = min(self.batcher.chunk, 256)


def _few(u: Tensor) -> Tensor:
    return u[:: max(1, len(u) // CHECKED)][:CHECKED]


def _free_density(site: Site, free: Tensor) -> Tensor:
    if (law := unconstrained(site.base)) is not None:
        return law.log_prob(free).sum()
    volume = site.transform.log_abs_det_jacobian(free, site.value)
    return site.fn.log_prob(site.value).sum(dtype=torch.float64) + volume.sum(dtype=torch.float64)


def _free_shape(site: Site) -> torch.Size:
    """Return the shape of a latent's unconstrained values, or say why it has none."""
    if site.masks:
        raise ValueError(
            f"The latent site {site.name!r} has a masked distribution, which is no proper prior to "
            "start from. Give it a proper one, however wide."
        )
    if site.fn.support.is_discrete:
        raise ValueError(
            f"The latent site {site.name!r} is discrete, and posterior draws continuous latents "
            "only. Sum it out, as MixtureSameFamily does. If it should be observed, pass its data."
        )
    try:
        return torch.Size(site.transform.inverse_shape(site.value.shape))
    except NotImplementedError:
        raise ValueError(
            f"No smooth map takes the real numbers onto the support of the site {site.name!r}. "
            "Reparameterise it, as with poutine.reparam."
        ) from None
