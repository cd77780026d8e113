"""VAEs and diffusion models as one hierarchical VAE in Pyro.

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probgen import plot as plot
    from probgen.algorithms.likelihood.estimate import Estimate as Estimate
    from probgen.algorithms.training.history import History as History
    from probgen.algorithms.training.loop import fit as fit
    from probgen.bayes.calibration import Calibration as Calibration
    from probgen.bayes.calibration import check_calibration as check_calibration
    from probgen.bayes.export.fits import predict as predict
    from probgen.bayes.export.fits import to_arviz as to_arviz
    from probgen.bayes.posterior import posterior as posterior
    from probgen.families.comparing import compare as compare
    from probgen.families.ddpm import DDPM as DDPM
    from probgen.families.importing import from_diffusers as from_diffusers
    from probgen.families.loading import load as load
    from probgen.families.vae import VAE as VAE
    from probgen.families.vae import HierarchicalVAE as HierarchicalVAE
    from probgen.maths.schedule import Schedule as Schedule

__version__ = "0.2.0"

_HOMES = {
    "Calibration": "bayes.calibration",
    "DDPM": "families.ddpm",
    "Estimate": "algorithms.likelihood.estimate",
    "HierarchicalVAE": "families.vae",
    "History": "algorithms.training.history",
    "Schedule": "maths.schedule",
    "VAE": "families.vae",
    "check_calibration": "bayes.calibration",
    "compare": "families.comparing",
    "fit": "algorithms.training.loop",
    "from_diffusers": "families.importing",
    "load": "families.loading",
    "posterior": "bayes.posterior",
    "predict": "bayes.export.fits",
    "to_arviz": "bayes.export.fits",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("probgen.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'probgen' has no attribute {name!r}")
    return getattr(import_module(f"probgen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "plot"]
