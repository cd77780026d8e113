"""Deciding whether a numeric column takes only the values seen: a scale, codes or doses.

A new value in an ordinal column is impossible, so the data must rule new values out. They do so
when each value next to an empty point of the lattice is too common for that point to be empty by
chance. The decaying tail of a count fails that test, and so does a value seen only a few times.
"""

import re

import numpy as np

# Scales, codes and doses are small multiples of one step. Years and repeated measurements are not.
MAX_MULTIPLE = 20
ALPHA = 1e-4
# The usual rating scales are likely a priori, and so need less evidence.
RATING_SCALES, RATING_ALPHA = ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6, 7]), 1e-2
# Surveys' codes for "refused" and the like, such as -9, -99, 77, 98 and 999.
_SENTINEL = re.compile(r"-[7-9]|-?(9+[6-9]|77+|88+)")


def levels(values: np.ndarray, counts: np.ndarray, step: float, least: int) -> np.ndarray | None:
    """Return the values to keep, if their counts give evidence that no others occur on the grid.

    A sentinel is kept only with the `least` count. Other values are common, or lie between two.
    """
    if not step or len(values) > 2 * MAX_MULTIPLE:
        return None
    sentinel = np.array([bool(_SENTINEL.fullmatch(f"{value:.15g}")) for value in values])
    if _is_truncated(values, counts, step):
        return values
    if _is_truncated(values[~sentinel], counts[~sentinel], step):
        return values[~sentinel | (counts >= least)]
    return None


def _is_truncated(values: np.ndarray, counts: np.ndarray, step: float) -> bool:
    """Test, at each edge, the hypothesis that the counts go on falling at the same rate.

    With c rows at an edge and b at its inner neighbour, the empty point would be r = min(1, c / b)
    times as likely as the edge. All c rows then miss it with probability (1 + r)^-c.
    """
    points = (values / step).round().astype(np.int64)
    if len(np.unique(points)) < max(2, len(values)):
        return False
    points //= np.gcd.reduce(points)
    if np.abs(points).max() > MAX_MULTIPLE:
        return False
    count_at = dict(zip(points.tolist(), counts.tolist(), strict=True))
    alpha = RATING_ALPHA if values.tolist() in RATING_SCALES else ALPHA
    for point, c in count_at.items():
        empty = [side for side in (-1, 1) if point + side not in count_at]
        if point == 0 == points[0]:  # Nothing is expected below a zero.
            empty.remove(-1)
        r = sum(min(1, c / count_at.get(point - side, c)) for side in empty)
        if empty and (1 + r) ** -c > alpha:
            return False
    return True
