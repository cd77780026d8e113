"""Refusing inference that would take an estimate of the bound for a joint density.

An ordinary ELBO is linear in the sites' log densities, so they may be scaled, or be unbiased
estimates. Importance weights and Markov chains exponentiate their sum, which must then be the log
density itself. Pyro sends a model the same messages either way, so only the call stack tells which
is running. It is read only by programs that are no density, and costs some ten microseconds.
"""

import inspect

from pyro.infer import ELBO, RenyiELBO, ReweightedWakeSleep, TraceTailAdaptive_ELBO, TraceTMC_ELBO
from pyro.infer.predictive import WeighedPredictive

_WEIGHING_LOSSES = (RenyiELBO, ReweightedWakeSleep, TraceTailAdaptive_ELBO, TraceTMC_ELBO)
_WEIGHING_MODULES = {
    "pyro.infer.importance": "Importance sampling",
    "pyro.infer.smcfilter": "SMCFilter",
    "pyro.infer.mcmc.util": "MCMC",
    "pyro.infer.mcmc.api": "MCMC",
}


def refuse(cause: str, remedy: str) -> None:
    """Raise ValueError if the inference that runs this program needs a joint density."""
    if (method := _weighing_caller()) is not None:
        raise ValueError(
            f"{method} needs the model's joint density to weigh its draws, but {cause}, so the "
            f"result would be wrong. {remedy}, or use Trace_ELBO."
        )


def _weighing_caller() -> str | None:
    """Name the innermost inference on the stack, unless it is an ordinary ELBO."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in ("pyro.infer.elbo", "pyro.infer.tracetmc_elbo", "pyro.infer.predictive"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, (*_WEIGHING_LOSSES, WeighedPredictive)):
                return type(owner).__name__
            if isinstance(owner, ELBO):
                return None
        elif module in _WEIGHING_MODULES:
            return _WEIGHING_MODULES[module]
        elif frame.f_code.co_name == "posterior" and module.startswith("probgen."):
            return "probgen.posterior"
        frame = frame.f_back
    return None
