"""Finding where a model is undefined. The samplers take that as zero density."""

from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.kernels.state import State
from probgen.bayes.model.densities import invalid_parameters
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target

MIN_POINTS, MAX_POINTS, MAX_WORK = 64, 1000, 0.05
# It matters if the density is NaN at this fraction of prior draws, or of points near the posterior.
MAX_NAN_IN_PRIOR, MAX_NAN_NEAR_POSTERIOR = 0.1, 0.005
MAX_LOG = 30  # Beyond it, a NaN is more likely an overflow than a fault of the model.


class Undefined(NamedTuple):
    note: str = ""
    large: bool = False
    near: bool = False  # Whether it cuts into the posterior.


def find_undefined(target: Target, state: State) -> Undefined:
    """Count NaN densities at draws of the prior, and around these draws of the posterior."""
    n = int(max(MIN_POINTS, min(MAX_POINTS, MAX_WORK / target.seconds_per_row)))
    base, a, b = (state.take(torch.randint(len(state.u), (n,))) for _ in range(3))
    near, site = _nan_fraction(target, base.u + 0.3 * (a.u - b.u), base.codes)
    regions, far = [f"{near:.1%} of points close to the posterior's draws"] * (near > 0), 0.0
    if not any(site.flat for site in target.program.of("latent")):
        u, codes = target.draw(n)
        limit = MAX_LOG + 100 * (a.u - b.u).abs().mean(0) + state.u.mean(0).abs()
        far, prior_site = _nan_fraction(target, u, codes, (u.abs() < limit).all(1))
        regions = [f"{far:.0%} of the prior's draws"] * (far >= 0.005) + regions
        site = site or prior_site
    if not regions:
        return Undefined()
    note = (
        f"The density at the site {site!r} is undefined (NaN) at {', and at '.join(regions)}. That "
        "part is taken to have zero density."
    )
    return Undefined(
        note,
        far >= MAX_NAN_IN_PRIOR or near >= MAX_NAN_NEAR_POSTERIOR,
        near >= MAX_NAN_NEAR_POSTERIOR,
    )


def check_parameters(target: Target, state: State) -> None:
    """Refuse draws at which a distribution has a parameter out of range, and yet gave a number."""
    joint, thinned = target.joint, state.take(slice(None, None, 1 + len(state.u) // 256))

    def per_draw(row: Values) -> Values:
        sites = joint.run(joint.split(row["u"]), row["codes"], joint.summaries).sites
        return {"": row["u"].sum() > torch.inf} | {
            f"{name}/{parameter}": bad
            for name, site in sites.items()
            if site.kind in ("latent", "observed") and site.cell_mask() is None
            for parameter, bad in invalid_parameters(site.base).items()
        }

    rows = {"u": thinned.u, "codes": target.complete(thinned.u, thinned.codes)}
    for key, bad in target.batcher(per_draw, rows).items():
        if bad.any():
            name, _, parameter = key.partition("/")
            raise ValueError(
                f"At the site {name!r}, the parameter {parameter!r} is out of its range at "
                f"{bad.double().mean():.0%} of the posterior's draws. Keep it in range with a "
                "link function, such as exp or sigmoid, or with a prior of the right support."
            )


def _nan_fraction(
    target: Target, u: Tensor, codes: Tensor, in_range: Tensor | bool = True
) -> tuple[float, str]:
    """Return the fraction of the points at which the density is NaN, and the site most to blame."""
    bad = target.state(u, codes).log_p.isnan() & in_range
    if not bad.any():
        return 0.0, ""
    terms = target.by_site(u[bad][:64], codes[bad][:64])
    return float(bad.double().mean()), max(terms, key=lambda name: int(terms[name].isnan().sum()))
