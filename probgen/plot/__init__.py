"""Pictures of models and posteriors, with matplotlib.

Each function draws on `ax`, or on a new figure, and returns the axes. None shows or saves anything.
"""

from probgen.plot.curves import bands, bound, history
from probgen.plot.rows import chain, latents, samples

__all__ = ["bands", "bound", "chain", "history", "latents", "samples"]
