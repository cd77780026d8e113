"""What a family asks of `fit`."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

from probgen.maths.gaussian import LinearGaussian
from probgen.training.objectives import Objective
from probgen.training.sources import Source


class Transforms(IntEnum):
    """How far a codec is fitted. Each stage includes those before it."""

    STANDARDIZATION = 0
    TAMING = 1  # A warp that only draws in wild cells.
    WARP = 2
    WHITENING = 3


class Recipe(NamedTuple):
    """The stages are the codec, `initialize`, and gradient steps if there are any `objectives`.

    Attributes:
        initialize: Fits what has a closed form or EM, to the training rows and by a deadline.
            It may return a Gaussian for the gradient steps to beat.
        batch_size, samples: The defaults of `fit`.
        refines: Whether a run that converges on the ELBO ends with `refining.refine`.
    """

    transforms: Transforms
    initialize: Callable[[Source, float], LinearGaussian | None]
    objectives: Mapping[str, type[Objective]] = {}
    batch_size: int = 128
    samples: int = 1
    refines: bool = False
