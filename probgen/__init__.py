"""VAEs and diffusion models as one hierarchical VAE in Pyro.

Names are imported on first use, so that the command line starts without torch.
"""

lazy import probgen.plot as plot
lazy from probgen.algorithms.likelihood.estimate import Estimate
lazy from probgen.algorithms.training.history import History
lazy from probgen.algorithms.training.loop import fit
lazy from probgen.bayes.calibration import Calibration, check_calibration
lazy from probgen.bayes.export.fits import predict, to_arviz
lazy from probgen.bayes.posterior import posterior
lazy from probgen.families.comparing import compare
lazy from probgen.families.ddpm import DDPM
lazy from probgen.families.importing import from_diffusers
lazy from probgen.families.learning import learn
lazy from probgen.families.loading import load
lazy from probgen.families.mixture import Mixture
lazy from probgen.families.vae import VAE, HierarchicalVAE
lazy from probgen.maths.schedule import Schedule

__version__ = "0.2.0"
__all__ = [
    "DDPM",
    "VAE",
    "Calibration",
    "Estimate",
    "HierarchicalVAE",
    "History",
    "Mixture",
    "Schedule",
    "check_calibration",
    "compare",
    "fit",
    "from_diffusers",
    "learn",
    "load",
    "plot",
    "posterior",
    "predict",
    "to_arviz",
]
