"""Recognising columns that are not to be modelled: identifiers and free text."""

import re

import numpy as np
import pandas as pd

from probgen.data import parsing

MAX_INFERRED_LABELS = 1000
_ID = re.compile(r"(^|[\W_])(?i:id|uuid|guid|ssn)$|[a-z](Id|ID)$")
_NUMBER = "(id|no|nr|num|number|code|key|ref|account)"
# Whole words, or their ends as in "surname": not "tournament", "personal" or "customer_income".
_PERSONAL = re.compile(
    rf"(?i:(name|e-?mail|phone|address)(e?s)?{_NUMBER}?)(?![a-z])(?<![A-Z](?=[A-Z]))|"
    rf"(?i:(patient|customer|client|user|subject|person)s?[\W_]?{_NUMBER}?)[\W\d_]*$"
)


class LeftOut(Exception):
    """A column is not to be modelled. The message says why."""


def screen(values: pd.Series, kind: str, context: bool) -> None:
    """Raise LeftOut for such a column."""
    if kind == "categorical":
        labels = pd.Series(values.astype(object).unique()).astype(str)
        _check_categories(values, labels, declared=isinstance(values.dtype, pd.CategoricalDtype))
    elif kind not in ("boolean", "date"):
        _check_numbers(parsing.numbers(values), values.nunique(), context)


def _check_numbers(values: pd.Series, distinct: int, context: bool) -> None:
    x, n = values.to_numpy(np.float64), len(values)
    if (x == x.round()).all() and n >= 10:
        name = str(values.name)
        named = distinct > 20 and (_ID.search(name) or (_PERSONAL.search(name) and x.min() > 1e6))
        run = values.dtype.kind in "iu" and distinct == n == np.ptp(x) + 1
        # A short run that starts elsewhere is more likely years or ages than a count of the rows.
        if named or (run and not context and (x.min() in (0, 1) or n > 500 or _ID.search(name))):
            raise LeftOut("an identifier")


def _check_categories(values: pd.Series, labels: pd.Series, declared: bool) -> None:
    """Leave out text that is not a choice among labels, which the model would have to store."""
    n, distinct, name = len(values), len(labels), str(values.name)
    wordy = labels.str.count(r"\S+").mean() >= 5
    varied = distinct > 10 or values.value_counts().eq(1).any()
    many = distinct > (12 if _ID.search(name) or _PERSONAL.search(name) else max(20, n / 4))
    unique = n >= 4 and distinct >= 0.8 * n
    mail = labels.str.fullmatch(r"\S+@\S+\.\w+").any()
    if unique or (not declared and (many or mail or (wordy and varied))):
        raise LeftOut("free text" if wordy else "an identifier")
    if distinct > MAX_INFERRED_LABELS and not declared:
        raise LeftOut(f"text with over {MAX_INFERRED_LABELS} different values")
