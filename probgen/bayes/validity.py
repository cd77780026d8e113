"""Finding where a model is undefined. The samplers take that as zero density."""

from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.kernels.state import State
from probgen.bayes.model.densities import invalid_parameters
from probgen.bayes.model.tape import Values
from probgen.bayes.target import Target

MIN_POINTS, MAX_POINTS, WORK = 64, 1000, 0.05
# It matters if this share of the prior is undefined, or this share of points close to the draws.
OF_PRIOR, OF_NEIGHBOURS = 0.1, 0.005
MAX_LOG = 30  # Beyond it, a NaN is more likely an overflow than a fault of the model.


class Undefined(NamedTuple):
    note: str = ""
    large: bool = False
    near: bool = False  # Whether it cuts into the posterior.


def census(target: Target, state: State) -> Undefined:
    """Count NaN densities at draws of the prior, and around these draws of the posterior."""
    n = int(max(MIN_POINTS, min(MAX_POINTS, WORK / target.seconds_per_row)))
    base, a, b = (state.take(torch.randint(len(state.u), (n,))) for _ in range(3))
    near, site = _share(target, base.u + 0.3 * (a.u - b.u), base.codes)
    parts, far = [f"{near:.1%} of points close to the posterior's draws"] * (near > 0), 0.0
    if not any(site.flat for site in target.program.of("latent")):
        u, codes = target.draw(n)
        reach = MAX_LOG + 100 * (a.u - b.u).abs().mean(0) + state.u.mean(0).abs()
        far, of_prior = _share(target, u, codes, (u.abs() < reach).all(1))
        parts, site = [f"{far:.0%} of the prior's draws"] * (far >= 0.005) + parts, site or of_prior
    if not parts:
        return Undefined()
    note = (
        f"The density at the site {site!r} is undefined (NaN) at {', and at '.join(parts)}. That "
        "part is taken to have zero density."
    )
    return Undefined(note, far >= OF_PRIOR or near >= OF_NEIGHBOURS, near >= OF_NEIGHBOURS)


def check_parameters(target: Target, state: State) -> None:
    """Refuse draws at which a distribution has a parameter out of range, and yet gave a number."""
    joint, some = target.joint, state.take(slice(None, None, 1 + len(state.u) // 256))

    def one(row: Values) -> Values:
        sites = joint.run(joint.split(row["u"]), row["codes"], joint.summaries).sites
        return {"": row["u"].sum() > torch.inf} | {
            f"{name}/{parameter}": bad
            for name, site in sites.items()
            if site.kind in ("latent", "observed") and site.counted() is None
            for parameter, bad in invalid_parameters(site.base).items()
        }

    rows = {"u": some.u, "codes": target.complete(some.u, some.codes)}
    for key, bad in target.batcher(one, rows).items():
        if bad.any():
            name, _, parameter = key.partition("/")
            raise ValueError(
                f"At the site {name!r}, the parameter {parameter!r} is out of its range at "
                f"{bad.double().mean():.0%} of the posterior's draws. Keep it in range with a "
                "link function, such as exp or sigmoid, or with a prior of the right support."
            )


def _share(
    target: Target, u: Tensor, codes: Tensor, usual: Tensor | bool = True
) -> tuple[float, str]:
    """Return the share of the points at which the density is NaN, and the first site to blame."""
    bad = target.state(u, codes).log_p.isnan() & usual
    if not bad.any():
        return 0.0, ""
    terms = target.by_site(u[bad][:64], codes[bad][:64])
    return float(bad.double().mean()), max(terms, key=lambda name: int(terms[name].isnan().sum()))
