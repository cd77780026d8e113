"""VAEs and diffusion models as one hierarchical VAE in Pyro.

Names are imported on first use, so that the command line starts without torch.
"""

lazy import probgen.plot as plot
lazy from probgen.api.comparing import compare
lazy from probgen.api.ddpm import DDPM
lazy from probgen.api.fitting import fit
lazy from probgen.api.importing import from_diffusers
lazy from probgen.api.learning import learn
lazy from probgen.api.loading import load
lazy from probgen.api.mixture import Mixture
lazy from probgen.api.vae import VAE, HierarchicalVAE
lazy from probgen.bayes.calibration import Calibration, check_calibration
lazy from probgen.bayes.export.fits import predict, to_arviz
lazy from probgen.bayes.posterior import posterior
lazy from probgen.maths.schedule import Schedule
lazy from probgen.tasks.scoring.estimate import Estimate
lazy from probgen.training.history import History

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
