"""Checks on the plain arguments that every layer takes, and warnings."""

import math
import warnings
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path


def warn(message: str) -> None:
    """Issue a warning at the user's own line."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent / "_")[:-1],))


def check_int(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """Return value as an int, or raise ValueError if it is no whole number in range."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    raise ValueError(f"{name} must be a whole number {span}, got {value!r}.")


def positive(name: str, value: object, *, or_zero: bool = False) -> float:
    """Return value as a float, or raise ValueError if it is not finite and positive."""
    if isinstance(value, Real) and (0 < float(value) < math.inf or (or_zero and value == 0)):
        return float(value)
    least = "zero or more" if or_zero else "above zero"
    raise ValueError(f"{name} must be a finite number, {least}, got {value!r}.")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return value, or raise ValueError if it is none of the choices."""
    if isinstance(value, str) and value in choices:
        return value
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
