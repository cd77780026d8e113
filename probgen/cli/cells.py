"""The text of cells, as people and spreadsheets write it."""

import re
from typing import Any
from unicodedata import normalize

import pandas as pd

from probgen.data.parsing import key

GAPS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null"])
# Among numbers, these are gaps too.
_DASHES = frozenset(
    ["-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", ".", "none", "na", "n.a.", "missing"]
)
# A spreadsheet would run text that starts like a formula, and is no number.
# An apostrophe keeps it text.
_FORMULA = r"'*(?![-+][\d.,]+$)[=+\-@\t\r]"
_UNITS = r"[$€£¥%]"
_NEGATIVE = r"^\(\s*(\d[^()]*)\)$|^(\d.*)-$"  # As accountants write them: (1.5), or 1.5-
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:[%s]\d{3})+"
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_ALLELES = re.compile(r"(?:([a-z])\1)+")


def escaped(text: Any) -> Any:
    return f"'{text}" if isinstance(text, str) and re.match(_FORMULA, text) else text


def unescaped(text: Any) -> Any:
    return re.sub(f"^'(?={_FORMULA})", "", text) if isinstance(text, str) else text


def is_number(text: str) -> bool:
    bare = re.sub(_NEGATIVE, r"-\1\2", re.sub(_UNITS, "", text).strip())
    return (
        re.fullmatch(rf"[-+\N{{MINUS SIGN}}]?[.,]?\d[\d.,{_SPACES}]*([eE][-+]?\d+)?", bare)
        is not None
    )


def decimal_mark(rows: list[list[str]], separator: str) -> str:
    """Return the mark that the numbers use, unless it could as well separate thousands."""
    numbers = [re.sub(rf"{_UNITS}|[{_SPACES}]", "", cell) for row in rows for cell in row[:1000]]
    certain, ambiguous = set(), {}
    for number in numbers:
        match = re.fullmatch(r"[^\d.,]?(\d*(?:[.,]\d{3})*)([.,])(\d+)([eE].*)?", number)
        if match is None:
            continue
        integer_part, mark = match[1], match[2]
        if mark in integer_part:  # Twice, so it separates thousands.
            certain |= {".,".replace(mark, "")} if len(match[3]) == 3 else set()
        elif re.fullmatch(_GROUPED % mark, number):
            ambiguous[mark] = number
        else:
            certain.add(mark)
    if len(certain) == 1:
        return certain.pop()
    example = ambiguous.get(",") or (ambiguous.get(".") if separator == ";" else None)
    if example and not certain:
        raise ValueError(
            f"the mark in {example} may be a decimal mark or separate thousands. Say which mark is "
            "the decimal one, with --decimal . or --decimal ,"
        )
    return "."


def tidied(
    values: pd.Series, decimal: str, known: frozenset[str], verbatim: bool, notes: list[str]
) -> pd.Series:
    """Return a column of text as numbers if it is numbers, and else with one spelling a label."""
    if values.dtype.kind in "iuf" or values.isna().all():
        return values
    if pd.api.types.infer_dtype(values) in ("boolean", "datetime", "datetime64", "date"):
        return values
    codes, distinct = values.factorize()
    known = known if verbatim else frozenset()
    text = pd.Series(
        [unescaped(" ".join(normalize("NFC", str(v)).split())) for v in distinct], dtype=object
    )
    if text[~text.isin(GAPS)].str.fullmatch("[A-Z]{2}").mean() == 1:
        known |= {"NA"}  # Among such codes, it is Namibia or North America.
    text = text.mask(text.isin(GAPS - known))
    dash = text.str.lower().isin(_DASHES) & ~text.isin(known)
    typed = pd.Series([not isinstance(v, str) for v in distinct])  # A spreadsheet's own numbers.
    numbers = _numbers(text, decimal)
    if decimal != ".":
        numbers = numbers.mask(typed, _numbers(text, "."))
    # Labels may be numbers, unless that would confuse some, as it would 1.1 and 1.10.
    labels = verbatim and (text.isin(known).any() or numbers.nunique() < text.nunique())
    if numbers.count() > 0.6 * text[~dash].count() and not labels:
        bad = numbers.isna() & text.notna() & ~dash
        parsed = numbers.astype(object).mask(bad, text) if bad.any() else numbers
    else:
        parsed = text if verbatim else _merge_spellings(text, codes, values.name, notes)
    result = parsed.reindex(codes).set_axis(values.index).infer_objects()
    result.name = values.name
    return result


def is_whole(values: pd.Series) -> bool:
    return (
        values.dtype.kind == "f"
        and len(values) > 0
        and bool(((values % 1 == 0) & (values.abs() < 2**53)).all())
    )


def _numbers(text: pd.Series, decimal: str) -> pd.Series:
    """Read numbers that may have thousands marks or a unit's sign. Codes such as 007 are none."""
    marks = ".,".replace(decimal, "") + _SPACES
    bare = text.str.replace(_UNITS, "", regex=True).str.strip().str.replace("\N{MINUS SIGN}", "-")
    bare = bare.str.replace(_NEGATIVE, r"-\1\2", regex=True)
    integer_part = rf"{_GROUPED % marks}|[-+]?(?:0|[1-9]\d*|(?=[{decimal}]\d))"
    pattern = rf"(?:{integer_part})(?:[{decimal}]\d*)?(?:[eE][-+]?\d+)?"
    plain = bare.where(bare.str.fullmatch(pattern, na=False))
    return plain.str.replace(f"[{marks}]", "", regex=True).str.replace(",", ".").astype(float)


def _merge_spellings(text: pd.Series, codes: Any, name: Any, notes: list[str]) -> pd.Series:
    """Merge labels that differ only in case into the most common. Genotypes, as Aa, stay apart."""
    keys = text.map(lambda v: v if pd.isna(v) or _ALLELES.fullmatch(key(v)) else key(v))
    if keys.nunique() == text.nunique():
        return text
    counts = pd.Series(codes).value_counts().reindex(text.index)
    most_common = (
        text[counts.sort_values(ascending=False, kind="stable").index].groupby(keys).first()
    )
    merged = keys.map(most_common)
    changed = (merged != text) & text.notna()
    notes.append(
        f"Read {text[changed].iloc[0]!r} as {merged[changed].iloc[0]!r} in the column {name!r}. "
        f'To keep them apart, pass --type "{name}=categorical".'
    )
    return merged


def check_no_totals(frame: pd.DataFrame) -> None:
    """Refuse a table that ends in a sum or a footnote, which would pass for a row."""
    first = frame.iloc[:, 0]
    for cell in first.iloc[-3:]:
        summary = isinstance(cell, str) and re.match(
            r"(?i)(grand )?totals?\b|sum$|(source|notes?):", cell
        )
        if summary and (first == cell).sum() == 1:
            raise ValueError(f"it ends in the line {cell!r}, which is no row of data. Delete it")
