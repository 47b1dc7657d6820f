"""GSM8K with the reasoning and the answer in XML tags. The functions have the forms that TRL takes."""

import re

SYSTEM = "Think inside <reasoning></reasoning>, then give the number alone inside <answer></answer>."
LAYOUT = re.compile(r"<reasoning>.+?</reasoning>\s*<answer>.+?</answer>\s*", re.DOTALL)
TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")

Messages = list[dict[str, str]]


def prepare(row: dict[str, str]) -> dict[str, object]:
    """For GRPO: a conversation to continue, and the number that the rewards compare with."""
    prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["question"]}]
    return {"prompt": prompt, "answer": row["answer"].rpartition("####")[2].strip().replace(",", "")}


def demonstrate(row: dict[str, str]) -> dict[str, object]:
    """For SFT: the same prompt, and the worked solution in the tags."""
    prepared = prepare(row)
    steps = re.sub(r"<<.*?>>", "", row["answer"].rpartition("####")[0]).strip()
    reply = f"<reasoning>{steps}</reasoning>\n<answer>{prepared['answer']}</answer>"
    return prepared | {"completion": [{"role": "assistant", "content": reply}]}


def correct(completions: list[Messages], answer: list[str], **_: object) -> list[float]:
    given = [re.search(r"<answer>(.*?)</answer>", each[0]["content"], re.DOTALL) for each in completions]
    return [float(bool(found and found[1].strip() == truth)) for found, truth in zip(given, answer, strict=True)]


def layout(completions: list[Messages], **_: object) -> list[float]:
    return [float(bool(LAYOUT.fullmatch(each[0]["content"]))) for each in completions]


def tags(completions: list[Messages], **_: object) -> list[float]:
    """Part of the credit, so that a model that has never written the whole layout has something to climb."""
    return [sum(each[0]["content"].count(tag) == 1 for tag in TAGS) / len(TAGS) for each in completions]
