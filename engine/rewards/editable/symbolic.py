from math_verify import parse, verify


def math_verify(response: str, ground_truth: str | list[str]) -> float | None:
    """1 if the response's result equals the answer as mathematics. None if the answer cannot be read as such."""
    if not isinstance(ground_truth, str | list):
        raise ValueError('a row has no text as its answer. Name that column under [data.columns]: answer = "…"')
    answers = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    given = parse(response if " " in response.strip() else _as_latex(response))
    expected = [parse(_as_latex(str(answer).rpartition("####")[2])) for answer in answers]
    return max((float(verify(each, given)) for each in expected if each), default=None)


def _as_latex(text: str) -> str:
    """The library finds a formula only between delimiters, which a bare answer lacks."""
    is_delimited = text.count("$") > 1 or any(mark in text for mark in ("\\boxed", "\\(", "\\[", "<answer>"))
    return text if is_delimited else f"\\boxed{{{text.strip()}}}"
