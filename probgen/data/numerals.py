"""Numbers written as text: the one rule by which a column of them is read, and written back."""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MIN_SHARE = 0.6  # Of a column's different values, for it to be numbers with mistakes among them.
_SPACE = "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_UNITS = "$€£¥%"
_OTHER = {".": ",", ",": "."}


class BadCell(ValueError):
    """A cell that its column's rule cannot read. `option` is the command line's remedy."""

    def __init__(self, text: pd.Series, bad: Any, problem: str, option: str = "") -> None:
        self.row, self.option = int(np.argmax(bad)), option
        self.holds = f"column {text.name!r} holds {text.iloc[self.row]!r}"
        self.problem = problem
        super().__init__(
            f"The {self.holds} in row {self.row} (counting from 0), {problem}. Correct it or leave "
            "the cell empty, or give the column the type categorical."
        )


def conventions(
    shown: set[str], stated: str | None = None, semicolons: bool = False
) -> dict[str, str]:
    """Return which mark is the decimal one in 1.250 and in 1,250, for those that are not in doubt.

    Args:
        shown: The decimal marks of the table's unambiguous numbers.
        semicolons: Whether they separate its cells, as they do where the decimal mark is a comma.
    """
    if stated:
        return dict.fromkeys(".,", stated)
    if "," in shown:  # Coordinates and pasted values keep their points, so 48.114 stays in doubt.
        return {} if "." in shown else {",": ","}
    if shown:
        return {".": "."} if semicolons else dict.fromkeys(".,", ".")
    return {} if semicolons else {".": "."}


def is_number(text: str) -> bool:
    """Whether a single cell looks like a number, in any notation."""
    bare = re.sub(rf"[{_UNITS}()]|{_SPACE}", "", text)
    return bool(re.fullmatch(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,]*([eE][-+]?\d+|-)?", bare))


def _pattern(decimal: str) -> str:
    whole = rf"[1-9]\d{{0,2}}(?:(?:[{_OTHER[decimal]}]|{_SPACE})\d{{3}})+|\d+"
    return rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


def _matches(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(pattern).to_numpy(bool, na_value=False)


class Numerals:
    """A column of stripped text, with NaN for its gaps, read as numbers."""

    def __init__(self, text: pd.Series) -> None:
        self.text, self.decimal = text, "."
        self._floats: Any = None  # Set if all are in Python's own notation, which is quick to read.
        with suppress(pa.ArrowInvalid):
            self._floats = pc.cast(pa.array(text, pa.large_string()), pa.float64())

    @cached_property
    def _bare(self) -> pd.Series:
        """The text with no units, and with accountants' (1.5) and 1.5- as -1.5."""
        if self._floats is not None:
            return self.text
        bare = self.text.str.replace(f"{_SPACE}*[{_UNITS}]{_SPACE}*", "", regex=True)
        bare = bare.str.replace("\N{MINUS SIGN}", "-")
        for negative in (r"^\( *(\d[^()]*?) *\)$", r"^(\d.*)-$"):
            bare = bare.str.replace(negative, r"-\1", regex=True)
        return bare

    @cached_property
    def _fits(self) -> dict[str, np.ndarray]:
        """The cells that are numbers, by decimal mark."""
        return {mark: _matches(self._bare, _pattern(mark)) for mark in ".,"}

    @cached_property
    def are_numbers(self) -> bool:
        """Whether the column is one of numbers. Codes such as 02134, or of 20 digits, are none."""
        if self._floats is None:
            numeric = self.text[self._fits["."] | self._fits[","]]
            if numeric.empty or numeric.nunique() <= MIN_SHARE * self.text.nunique():
                return False
        elif (pc.max(pc.abs(self._floats)).as_py() or 0) < 1e19:
            return not _matches(self.text[self.text.str.startswith("0")], r"0\d+").any()
        return not _matches(self.text, r"0\d+|\d{20,}").any()

    @cached_property
    def shown(self) -> set[str]:
        """The decimal marks of the cells that can be read only one way."""
        if self._floats is not None:
            marked = self.text[self.text.str.contains(".", regex=False)]
            parts = (marked.iloc[:100], marked)  # The first few nearly always settle it.
            return {"."} if any(not _matches(p, _pattern(",")).all() for p in parts) else set()
        return {m for m in ".," if (self._fits[m] & ~self._fits[_OTHER[m]]).any()}

    def read(self, usual: Mapping[str, str] | None = None) -> pd.Series:
        """Return the numbers, or raise BadCell. `usual` is from `conventions`."""
        usual = conventions(self.shown) if usual is None else usual
        if self._floats is not None and (usual.get(".") == "." or self.shown):
            return self._series(self.text, self._floats)
        if self._floats is None:
            odd = self.text.notna().to_numpy() & ~(self._fits["."] | self._fits[","])
            if odd.any():
                raise BadCell(self.text, odd, "which is not a number", "--na")
        self.decimal = self._decimal_mark(usual)
        plain = self._bare.str.replace(f"[{_OTHER[self.decimal]}]|{_SPACE}", "", regex=True)
        plain = plain.str.replace(",", ".")
        floats = pc.cast(pa.array(plain, pa.large_string()), pa.float64())
        percent = self._percentages(floats.to_numpy(zero_copy_only=False))
        if not percent.any():
            return self._series(plain, floats)
        numbers: Any = self._series(plain, floats).astype(float)
        # 7e-2 is the number that 0.07 is read as, and 7 * 0.01 is not.
        numbers[percent] = [float(Decimal(v).scaleb(-2)) for v in plain[percent]]
        return numbers

    def write(self, numbers: pd.Series) -> list[str]:
        """Return numbers in the notation of the column, which has been read. None is rounded."""
        given = self.text.dropna()
        given = given.iloc[:: len(given) // 1000 + 1]
        units = given.str.extract(rf"^[-+(]?([$€£¥]\s?)?.*?(\s?[{_UNITS}])?\)?$").fillna("")
        prefix, suffix = units.value_counts().index[0] if len(given) else ("", "")
        digits = given.str.extract(rf"[{self.decimal}](\d+)")[0].str.len().fillna(0)
        places = int(digits.min()) if len(given) else 0
        marks = given.str.extract(rf"\d([{_OTHER[self.decimal]}]|{_SPACE})\d{{3}}")[0].dropna()
        notation = str.maketrans({".": self.decimal, ",": marks.iloc[0] if len(marks) else ""})

        def written(number: Any) -> str:
            exact = Decimal(str(number)).scaleb(2 * ("%" in suffix)).normalize()
            needed = max(places, -int(exact.as_tuple().exponent))
            text = f"{abs(exact):,.{needed}f}" if abs(exact.adjusted()) < 19 else f"{abs(exact):e}"
            return f"{'-' * (exact < 0)}{prefix}{text.translate(notation)}{suffix}"

        return [written(number) for number in numbers.array]

    def _decimal_mark(self, usual: Mapping[str, str]) -> str:
        fits, shown = self._fits, self.shown
        if len(shown) == 2:
            rarer = min(".,", key=lambda mark: fits[mark].sum())
            bad = fits[rarer] & ~fits[_OTHER[rarer]]
            raise BadCell(self.text, bad, "whose decimal mark is not that of the other rows")
        decimal = next(iter(shown), None)
        for mark in ".,":
            marked = self._bare.str.contains(mark, regex=False).to_numpy(bool, na_value=False)
            doubtful = marked & fits["."] & fits[","]
            # Beside 1.250,5 the point of 1.250 separates thousands. Beside 3,5 it need not.
            if not doubtful.any() or decimal == mark or (marked & ~doubtful).any():
                continue
            if mark not in usual or decimal not in (None, usual[mark]):
                problem = "whose mark may be a decimal mark or separate thousands"
                raise BadCell(self.text, doubtful, problem, "--decimal")
            decimal = usual[mark]
        return decimal or usual.get(",", ".")

    def _percentages(self, numbers: np.ndarray) -> np.ndarray:
        """Mark the cells in percent, once it is clear that the column has one unit."""
        masks = (self.text.str.contains(unit, regex=False) for unit in _UNITS)
        *_, percent = units = [mask.to_numpy(bool, na_value=False) for mask in masks]
        if len(used := sorted((mask for mask in units if mask.any()), key=np.sum)) > 1:
            raise BadCell(self.text, used[0], "whose unit is not that of the other rows")
        if percent.any() and (bad := ~percent & (np.abs(numbers) > 1)).any():
            raise BadCell(self.text, bad, "which may or may not be in percent, as others are")
        return percent

    def _series(self, plain: pd.Series, floats: Any) -> pd.Series:
        """Integers are read from their digits, since float64 would merge large ones."""
        numbers = pd.Series(floats.to_numpy(zero_copy_only=False), plain.index, name=plain.name)
        if numbers.abs().max() >= 2**53 and _matches(plain.dropna(), r"[-+]?\d+").all():
            exact = pd.array([None if pd.isna(v) else int(v) for v in plain])
            return pd.Series(exact, plain.index, name=plain.name)
        return numbers
