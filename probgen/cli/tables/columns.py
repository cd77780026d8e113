"""From the cells of a text file or a sheet to typed columns: gaps, numbers and labels."""

import re
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from probgen.cli.tables.source import ErrorValue, Hints, Source
from probgen.data.numerals import BadCell, Numerals, conventions
from probgen.data.parsing import key, looks_like_dates

GAPS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null"])
_ERRORS = frozenset(["#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"])
# Among numbers and dates, these are gaps too.
_DASHES = (
    _ERRORS
    | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "."}
    | {
        spell(word)
        for word in ("none", "na", "n.a.", "missing")
        for spell in (str, str.title, str.upper)
    }
)
_ALLELES = re.compile(r"(?:([a-z])\1)+")
_REMEDIES = {
    "--decimal": "Say which mark is the decimal one, with --decimal . or --decimal ,",
    "--na": "Correct it, or pass it to --na if it marks a gap. If the column holds labels, fit "
    'with --type "{}=categorical"',
    "": "Write the whole column one way",
}


def typed(source: Source, hints: Hints, notes: list[str]) -> pd.DataFrame:
    """Return the rows that are not empty, indexed by their positions, without their labels."""
    cells = source.cells
    if cells.shape[1] > 1 and (empty := cells.isna().all(axis=1)).any():
        notes.append(f"Skipped {empty.sum()} empty row{'s' * int(empty.sum() > 1)}.")
        cells = cells[~empty]
    if "" in cells and cells.shape[1] > 1:
        notes.append("Took the first column, which has no name, for row labels.")
        cells = cells.drop(columns="")
    unread = set(source.unused(hints.names) if hints.names else ())
    unread |= {name for name in cells.columns if key(name) in hints.ignored}
    columns = {n: _Column(v, hints) for n, v in cells.items() if n not in unread}
    shown = {mark for c in columns.values() if c.numeric for mark in c.numerals.shown}
    usual = conventions(shown, hints.decimal, source.separator == ";")
    values = {}
    for name in cells:
        try:
            values[name] = columns[name].read(usual, notes) if name in columns else cells[name]
        except BadCell as bad:
            line = "" if source.lines is None else f"in line {source.lines[cells.index[bad.row]]} "
            remedy = _REMEDIES[bad.option].format(name)
            raise ValueError(f"{line}the {bad.holds}, {bad.problem}. {remedy}") from None
    source.numerals = {str(n): c.numerals for n, c in columns.items() if c.numeric}
    return pd.DataFrame(values, copy=False)


class _Column:
    """A column's cells, split into text and the values that a sheet has typed itself."""

    def __init__(self, cells: pd.Series, hints: Hints) -> None:
        self.cells, self.verbatim = cells, key(cells.name) in hints.verbatim
        self.own, text = cells.iloc[:0], cells
        if cells.dtype == object:
            worded = np.array([isinstance(value, str) for value in cells], bool)
            errors = np.array([isinstance(value, ErrorValue) for value in cells], bool)
            self.own, text = cells[~worded].dropna(), cells.where(worded & ~errors).astype("str")
            self.own = self.own[~self.own.astype(str).isin(hints.na)]
        known = hints.labels if self.verbatim else frozenset()
        text = text.str.strip()
        gaps = _among(text, (GAPS - known) | set(hints.na))
        if gaps.any() and "NA" not in hints.na and self.own.empty:
            codes = text[~gaps].dropna().str.fullmatch("[A-Z]{2}")
            if len(codes) and codes.all():  # Among such codes, NA is Namibia or North America.
                gaps &= text != "NA"
        self.text = text.mask(gaps) if gaps.any() else text
        self.dashes = _among(self.text, _DASHES - known)
        self.numerals = Numerals(self.text.mask(self.dashes) if self.dashes.any() else self.text)
        self.numeric = self._is_numeric(known)

    def _is_numeric(self, known: frozenset[str]) -> bool:
        words = self.numerals.text
        if len(self.own):
            if not all(type(value) in (int, float) for value in self.own):
                return False
            both = Numerals(words.fillna(self.own.astype(str)))
        else:
            both = self.numerals
        if not both.text.count() or not both.are_numbers:
            return False
        if not self.verbatim:
            return True
        # Labels may be numbers, unless that would confuse some, as it would 1.1 and 1.10.
        numbers = pd.to_numeric(both.text, errors="coerce")
        return not both.text.isin(known).any() and numbers.nunique() == both.text.nunique()

    def read(self, usual: dict[str, str], notes: list[str]) -> pd.Series:
        values = self._numbers(usual) if self.numeric else self._others(notes)
        lost = self.cells[values.isna()].dropna()
        if len(errors := lost[lost.isin(_ERRORS)]):
            notes.append(
                f"Read {errors.iloc[0]} as a gap in the column {self.cells.name!r}, where "
                f"{len(errors)} of the cells hold errors."
            )
        return values

    def _numbers(self, usual: dict[str, str]) -> pd.Series:
        numbers = self.numerals.read(usual)
        if len(self.own):
            numbers = numbers.astype(object).mask(numbers.isna(), self.own).astype(float)
        if numbers.dtype != float:
            return numbers
        x = numbers.dropna().to_numpy()
        if ((x == x.round()) & (np.abs(x) < 2**53)).all():
            return numbers.astype("Int64" if numbers.hasnans else "int64")
        return numbers

    def _others(self, notes: list[str]) -> pd.Series:
        words = self.numerals.text.dropna()
        if len(self.own) and words.empty:
            return self.own.reindex(self.cells.index).infer_objects()
        text = self.numerals.text if len(words) and looks_like_dates(words) else self.text
        if len(self.own):
            text = text.fillna(self.own.astype(str))
        codes, distinct = text.factorize()
        labels: Any = pd.Series(
            [" ".join(normalize("NFC", str(v)).split()) for v in distinct.tolist()], dtype="str"
        )
        if not self.verbatim and len(labels) and labels.str.lower().isin(["true", "false"]).all():
            labels = (labels.str.lower() == "true").astype("boolean" if text.hasnans else bool)
        elif not self.verbatim:
            labels = _merge_spellings(labels, codes, text.name, notes)
        return labels.reindex(codes).set_axis(text.index).rename(text.name)


def _among(text: pd.Series, words: Any) -> pd.Series:
    return text.isin(sorted(words))


def _merge_spellings(text: pd.Series, codes: Any, name: Any, notes: list[str]) -> pd.Series:
    """Merge labels that differ only in case into the most common. Genotypes, as Aa, stay apart."""
    if text.str.casefold().nunique() == text.nunique():
        return text
    keys = text.map(lambda v: v if _ALLELES.fullmatch(key(v)) else key(v))
    counts = pd.Series(codes).value_counts().reindex(text.index)
    by_count = text[counts.sort_values(ascending=False, kind="stable").index]
    merged = keys.map(by_count.groupby(keys).first())
    if (changed := merged != text).any():
        notes.append(
            f"Read {text[changed].iloc[0]!r} as {merged[changed].iloc[0]!r} in the column "
            f'{name!r}. To keep them apart, pass --type "{name}=categorical".'
        )
    return merged
