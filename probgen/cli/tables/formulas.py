"""A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""

import re
from typing import Any

_NUMBER = r"[-+][-$€£¥]? ?[\d.,' \xa0\u202f]*(?:[eE][-+]?\d+)? ?[$€£¥%]?\Z"
_FORMULA = rf"'*(?!{_NUMBER})[=+\-@\t\r]"


def escaped(text: Any) -> Any:
    return f"'{text}" if isinstance(text, str) and re.match(_FORMULA, text) else text


def unescaped(text: str) -> str:
    return re.sub(f"^'(?={_FORMULA})", "", text)
