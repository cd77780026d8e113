"""Property tests for your own schedules, likelihoods and Pyro pairs.

It needs the extra: pip install "probgen[testing]".
"""

try:
    import hypothesis as _hypothesis  # noqa: F401
except ImportError as error:
    raise ImportError(
        'probgen.testing needs Hypothesis. Install it with: pip install "probgen[testing]"'
    ) from error

from probgen.testing import strategies
from probgen.testing.exact import GaussianMixture, LinearGaussian
from probgen.testing.likelihoods import check_likelihood
from probgen.testing.pairs import check_pair
from probgen.testing.schedules import check_schedule

__all__ = [
    "GaussianMixture",
    "LinearGaussian",
    "check_likelihood",
    "check_pair",
    "check_schedule",
    "strategies",
]
