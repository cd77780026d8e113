"""The groups of an ArviZ container, worked out from a program and draws of its latents."""

from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.batching import Batcher
from probgen.bayes.diagnostics import misfit
from probgen.bayes.program import Program, Values
from probgen.bayes.sites import Site

MOST_PRIOR_DRAWS = 1000


class Groups(NamedTuple):
    """Draws have shape (chains, draws, ...).

    Attributes:
        log_joint: The model's log density at each draw.
        misfit: For each observed site, the share of replicates that fit as badly as the data.
        left_out: Why some sites have no log-likelihood, if any have none.
    """

    draws: dict[str, Values]
    log_joint: Tensor
    misfit: dict[str, float]
    left_out: str


def collect(batcher: Batcher, latents: Values) -> Groups:
    """Run the model at each draw of the latents, and as often from its prior."""
    program, shape = batcher.program, next(iter(latents.values())).shape[:2]
    observed = [site.name for site in program.of("observed")]
    drawable = [site.name for site in program.of("observed") if _can_draw(site)]
    hidden = [site.name for site in program.of("latent", "deterministic")]

    def score(values: Values, generated: Values | None) -> Values:
        sites = program.run(lambda site: values.get(site.name), generated)
        joint = sum(s.log_prob() for s in sites.values() if s.kind != "deterministic")
        found = {f"posterior {name}": sites[name].value for name in hidden}
        found |= {f"log_likelihood {name}": sites[name].pointwise() for name in observed}
        return found | {"joint ": torch.as_tensor(joint)}

    flat = {name: v.flatten(0, 1) for name, v in latents.items()}
    with torch.no_grad():
        scored = _grouped(batcher(score, flat, shape.numel(), random=False), shape)
        again = simulate(batcher, flat, shape)
        prior = simulate(batcher, {}, torch.Size([1, min(shape.numel(), MOST_PRIOR_DRAWS)]))
    pointwise = scored.get("log_likelihood", {})
    totals = {name: v.reshape(*shape, -1).sum(-1) for name, v in pointwise.items()}
    local = {
        name: own
        for name in observed
        if (own := _own_latent(program, name, {k: v[0] for k, v in flat.items()}))
    }
    draws = {
        "posterior": scored["posterior"],
        "posterior_predictive": {name: again["value"][name] for name in drawable},
        "log_likelihood": {
            name: _unmasked(program.sites[name], v)
            for name, v in pointwise.items()
            if name not in local
        },
        "prior": {name: prior["value"][name] for name in hidden},
        "prior_predictive": {name: prior["value"][name] for name in drawable},
    }
    misfits = {name: misfit(totals[name], again["density"][name]) for name in drawable}
    reasons = (
        f"Each observation of {name!r} has its own latent in {own!r}, so loo on p({name} | {own}) "
        "would be a harmonic-mean estimate, and far too high. Score held-out data instead."
        for name, own in local.items()
    )
    return Groups(draws, scored["joint"][""], misfits, " ".join(reasons))


def simulate(batcher: Batcher, given: Values, shape: torch.Size) -> dict[str, Values]:
    """Draw all sites but those given, observed ones too. Returns their "value" and "density"."""
    program = batcher.program
    drawable = {site.name for site in program.of("observed") if _can_draw(site)}

    def one(values: Values, generated: Values | None) -> Values:
        sites = program.run(
            lambda site: _replicate(site) if site.name in drawable else values.get(site.name),
            generated,
        )
        found = {f"value {name}": s.value for name, s in sites.items() if s.kind != "factor"}
        return found | {f"density {name}": sites[name].cells().sum() for name in drawable}

    with torch.no_grad():
        return _grouped(batcher(one, given, shape.numel(), random=True), shape)


def _replicate(site: Site) -> Tensor:
    """Draw as many values as were observed: with no plate, one distribution may serve many."""
    observed = site.value.shape[: site.value.ndim - len(site.base.event_shape)]
    shape = torch.broadcast_shapes(observed, site.base.batch_shape)
    with site.named():
        return (site.base if shape == site.base.batch_shape else site.base.expand(shape)).sample()


def _can_draw(site: Site) -> bool:
    try:
        _replicate(site)
    except NotImplementedError:
        return False
    return True


def _unmasked(site: Site, pointwise: Tensor) -> Tensor:
    """Leave out masked observations, which loo would count."""
    return pointwise if site.counted() is None else pointwise[:, :, (pointwise != 0).any(0).any(0)]


def _own_latent(program: Program, name: str, draw: Values) -> str | None:
    """Return a latent that has an entry for each of a site's observations, if there is one."""
    observed = program.sites[name]
    plates, n = set(observed.plates.values()), observed.pointwise().numel()
    for site in (site for site in program.of("latent") if site.mask is None):
        noise = "noise_of" in site.infer  # A decoder's noise in each cell is too small to matter.
        entries = site.fn.batch_shape.numel() if noise or site.plates else site.value.numel()
        shared = plates and plates <= set(site.plates.values())
        if shared or (entries == n > 1 and _is_local(program, name, site.name, draw)):
            return site.infer.get("noise_of", site.name)
    return None


def _is_local(program: Program, name: str, latent: str, draw: Values) -> bool:
    """Whether some cell of a latent bears on the first observation and on no other."""
    try:
        with torch.enable_grad():
            value = draw[latent].clone().requires_grad_()
            sites = program.run(lambda site: (draw | {latent: value}).get(site.name))
            terms = sites[name].pointwise().flatten()
            parts = (terms[0], terms[1:] @ torch.rand_like(terms[1:]))
            first, others = (torch.autograd.grad(v, value, retain_graph=True)[0] for v in parts)
    except RuntimeError:  # There is no gradient.
        return False
    return bool(((first != 0) & (others == 0)).any())


def _grouped(flat: Values, shape: torch.Size) -> dict[str, Values]:
    groups: dict[str, Values] = {}
    for key, values in flat.items():
        group, _, name = key.partition(" ")
        groups.setdefault(group, {})[name] = values.unflatten(0, shape)
    return groups
