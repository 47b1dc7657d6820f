"""Reads the result that a text ends on: a number where it is one, and otherwise the formula as written."""

from fractions import Fraction

import regex

# A minus counts as a sign only where it cannot be a subtraction, and a comma only before three digits.
_NUMBER = regex.compile(
    r"(?P<sign>(?<![A-Za-z0-9_)])[-−][$€£]?)?"
    r"(?:(?P<whole>[0-9]{1,99})⁺)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]{1,1000})(?:\.[0-9]{1,1000})?"
    r"|(?<![A-Za-z0-9_.])\.[0-9]{1,1000})"
    r"(?:[eE](?P<exponent>[-+]?[0-9]{1,3})(?![0-9]))?"
    r"(?:/(?P<divisor>[1-9][0-9]{0,99})(?![.,]?[0-9]))?"
)
_RESULT_MARK = regex.compile(r"####|\\(?:boxed|fbox)\s*\{|<answer>")
_BRACED = regex.compile(r"\{((?:[^{}]++|(?R))*+)\}")
# In order. `⁺` joins a mixed number's whole part to its fraction.
_SPELLINGS = [
    (regex.compile(pattern), plain)
    for pattern, plain in {
        r"\{,\}": ",",
        r"\\[!,;]|\\(?:left|right)(?![a-z])|\^\{?\\circ\}?|\\[()\[\]]": "",
        r"\\([$%])": r"\1",
        r"\\ ": " ",
        r"\\(?:text(?:bf|rm)?|mathrm|mathbf|mbox)\s*\{([^{}]*)\}(?:\^\{?[23]\}?)?": r" \1",
        r"\\[dt]frac": r"\\frac",
        r"\\(sqrt)\s*([0-9])": r"\\\1{\2}",
        r"\\frac\s*(?|([0-9])|\{(-?[0-9]+)\})\s*(?|([0-9])|\{(-?[0-9]+)\})": r"\\frac{\1}{\2}",
        r"\\frac\{(-?[0-9]+)\}\{-([0-9]+)\}": r"-\\frac{\1}{\2}",
        r"-\\frac\{-": r"\\frac{",
        r"(?<=[0-9]) ?\\frac\{([0-9]+)\}\{([0-9]+)\}": r"⁺\1/\2",
        r"\\frac\{(-?[0-9]+)\}\{([0-9]+)\}": r"\1/\2",
        r"(?<=[0-9]) ?(?:\\times|\\cdot|×) ?10\^\{(-?[0-9]+)\}": r"e\1",
        r"(?<=[0-9]) ?(?:\\times|\\cdot|×) ?10\^(-?[0-9]+)": r"e\1",
        r"\^\{([0-9A-Za-z])\}": r"^\1",
        "π": r"\\pi",
    }.items()
]
_SYMBOL = regex.compile(r"\\[A-Za-z]|[\^√]")
_VARIABLE = regex.compile(r"(?<=[0-9])[A-Za-z](?![A-Za-z])|[A-Za-z] ?[-+*/]|[-+*/] ?[A-Za-z](?![A-Za-z])")
_PROSE = regex.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}|[^\P{L}A-Za-z]|\n")


def final_answer(text: str, is_reference: bool = False) -> Fraction | str | None:
    """That of the last `####`, `\\boxed{` or `<answer>`; failing those, the last number.

    A reference with no words in it is a result as a whole, as `(1, 2)` is.
    """
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    result = _marked_result(text) or ("" if _PROSE.search(text.strip()) or not is_reference else text)
    result = result.rpartition("=")[2]
    numbers = list(_NUMBER.finditer(result))
    is_compound = len(numbers) > 1 or _VARIABLE.search(_NUMBER.sub("0", result))
    if _SYMBOL.search(result) or (numbers and is_compound and not _PROSE.search(result.strip())):
        return _as_formula(result)
    if numbers:
        return _value(numbers[0])
    last = next(reversed(list(_NUMBER.finditer(text))), None)
    if last is None:
        return None
    word = regex.search(r"(?r)[!-<>-~√]*", text, endpos=last.start()), regex.match(r"[!-~]*", text, pos=last.end())
    formula = last[0].join(part[0] if part else "" for part in word)
    return _as_formula(formula) if _SYMBOL.search(formula) else _value(last)


def _marked_result(text: str) -> str:
    mark = next(reversed(list(_RESULT_MARK.finditer(text))), None)
    if mark is None or (mark[0] == "####" and _is_heading(text[mark.end() :])):
        return ""
    if mark[0].endswith("{") and (braced := _BRACED.match(text, pos=mark.end() - 1)):
        return str(braced[1])
    return text[mark.end() :].lstrip().split("\n")[0].partition("</answer>")[0]


def _is_heading(after_hashes: str) -> bool:
    """Markdown's `#### Step 2`, with the working still to come, is not GSM8K's `#### 72`."""
    line, _, rest = after_hashes.strip().partition("\n")
    return bool(regex.search(r"\p{L}", line) and _NUMBER.search(rest))


def _value(number: regex.Match[str]) -> Fraction:
    value = Fraction(number["digits"].replace(",", "")) * Fraction(10) ** int(number["exponent"] or 0)
    value = int(number["whole"] or 0) + value / int(number["divisor"] or 1)
    return -value if number["sign"] else value


def _as_formula(text: str) -> str:
    return regex.sub(r"[\s$*]", "", text).rstrip(".,")
