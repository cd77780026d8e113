"""Running a check as a seeded Hypothesis search."""

from collections.abc import Callable
from typing import Any

import hypothesis
from hypothesis import strategies as st
from torch import Tensor

from probgen.checks import check_int
from probgen.seeding import check_seed, seeded

# How many standard errors make a failure. A correct estimate is this far off once in 5e8 checks.
STANDARD_ERRORS = 6


def search(check: Callable[[Any], None], name: str, cases: Any, examples: int, seed: int) -> None:
    """Run check(case) over generated cases, and raise AssertionError for the simplest that fails.

    Args:
        name: What a case is called in the message.
        cases: A strategy, or anything else as the only case.
    """

    @hypothesis.seed(check_seed(seed))
    @hypothesis.settings(
        # Not the profile in force: the user's, or the one that Hypothesis loads under CI.
        hypothesis.settings.get_profile("default"),
        max_examples=check_int("examples", examples),
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(cases if isinstance(cases, st.SearchStrategy) else st.just(cases))
    def run(case: Any) -> None:
        try:
            with seeded(seed):  # The same draws for every case, so that a failure can be shrunk.
                check(case)
        except (AssertionError, ArithmeticError, ValueError, RuntimeError) as error:
            message = f"{error}\nSmallest counter-example: {name} = {_show(case)}"
            raise AssertionError(message) from (None if type(error) is AssertionError else error)

    run()


def require(holds: Any, message: str) -> None:
    """Like assert, but never optimised away."""
    if not holds:
        raise AssertionError(message)


def _show(case: Any) -> str:
    if isinstance(case, tuple):
        return f"({', '.join(map(_show, case))})"
    return f"tensor({case.tolist()})" if isinstance(case, Tensor) else repr(case)
