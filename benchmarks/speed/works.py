"""The steps that are timed, who takes them, and their rows."""

import json
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
RANK, LEARNING_RATE, TEMPERATURE = 16, 1e-6, 1.0
# A side is named by its package, and then by how it is set.
TILLER, WITHOUT_CPU_MATH = "mlx-tiller", "mlx-tiller without cpu_math"
OURS = {TILLER: "Tiller", WITHOUT_CPU_MATH: "Tiller without `cpu_math`"}
_TEXT_PEERS = ("unsloth-zoo", "inductive-mlxrl", "mlx-lm-lora")

_SYSTEM = "Work through the problem step by step."
# Every digit is a token of its own, so all rows have 119 tokens.
_STORY = (
    "A farm sends {} crates of apples to the market every morning, and {} crates of pears every evening. "
    "Each crate of apples weighs 12 kilograms, and each crate of pears weighs 9 kilograms. "
    "The lorry that carries them holds 750 kilograms at most, and it may not be loaded with both kinds of fruit. "
)
_QUESTION = "How many trips does the lorry make in one week if the market is closed on Sundays?"
_CHOSEN = (
    "The apples weigh 12 times {} kilograms a day, and the pears 9 times {} kilograms. Divide each by 750 and round "
    "up to find the trips of one day. Add the two, and multiply the sum by the 6 days on which the market is open."
)
_REJECTED = "The lorry makes one trip for the {} crates of apples and one for the {} crates of pears, so 14 in a week."
# For each of a step's uneven rows: how often the story is told, and how many words the answer has.
_UNEVEN = ((1, 45), (0, 12), (2, 120), (0, 30))
_UNEVEN_QUESTIONS = (
    "What is the capital of France?",
    "Name one colour.",
    "Explain how rain forms.",
    "Say in one sentence what a lorry is.",
)


@dataclass(frozen=True)
class Work:
    title: str
    method: str
    peers: tuple[str, ...] = ()
    generations: int = 8
    completion_tokens: int = 32
    has_images: bool = False
    vision_lora: bool = False
    story_repeats: int = 1
    # What a real run often has, and Tiller does less work for.
    ties: bool = False
    one_row: bool = False
    # Every step has the same few rows, so that each side's steps are alike however it shuffles.
    uneven: bool = False
    system_examples: int = 0
    prompts: int = 1
    beta: float = 0.0
    memory_budget_mb: int | None = None

    @property
    def batch_size(self) -> int:
        return len(_UNEVEN) if self.uneven else self.prompts

    @property
    def model(self) -> str:
        return VISION_MODEL if self.has_images else TEXT_MODEL


def _vision(title: str, peers: tuple[str, ...], generations: int, **options: Any) -> Work:
    return Work(title, "grpo", peers, generations, completion_tokens=24, has_images=True, **options)


WORKS = {
    "text": Work("GRPO, 8 × 32 tokens", "grpo", (*_TEXT_PEERS, "unsloth-zoo with checkpointing")),
    "system": Work(
        "GRPO with KL, 4 prompts after three worked examples, 8 × 32 tokens",
        "grpo",
        _TEXT_PEERS,
        system_examples=3,
        prompts=4,
        beta=0.04,
    ),
    "lengths": Work(
        "GRPO, 4 prompts whose answers differ tenfold, 8 × 160 tokens, in too little memory for all at once",
        "grpo",
        completion_tokens=160,
        prompts=4,
        uneven=True,
        memory_budget_mb=200,
    ),
    "vision": _vision("GRPO, an image, 4 × 24 tokens", ("mlx-vlm", "unsloth-zoo"), 4),
    "vision-8": _vision("The same, 8 × 24 tokens", ("mlx-vlm",), 8),
    "vision-lora": _vision("The same, 4 × 24 tokens, vision LoRA", ("mlx-vlm",), 4, vision_lora=True),
    "dpo": Work("DPO", "dpo", ("mlx-lm-lora",)),
    "sft": Work("SFT", "sft", ("mlx-lm-lora", "mlx-lm")),
    "sft-uneven": Work("SFT, 4 rows whose answers differ tenfold", "sft", ("mlx-lm",), uneven=True),
    "sft-system": Work("The same, after two worked examples", "sft", ("mlx-lm",), uneven=True, system_examples=2),
    "dpo-uneven": Work("DPO, 4 pairs of uneven length", "dpo", ("mlx-lm-lora",), uneven=True),
    "ties": Work("`text`, when the rewards tie", "grpo", ties=True),
    "repeats": _vision("`vision`, when the image was seen before", (), 4, one_row=True),
    "group": Work("`text`, 10 times the group", "grpo", generations=80),
    "prompt": Work("`text`, 10 times the prompt", "grpo", story_repeats=15),
    "completion": Work("`text`, 10 times the completion limit", "grpo", completion_tokens=320),
}


def package_of(side: str) -> str:
    return side.split()[0]


def by_place(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
    """Never ties, even where the completions are the same."""
    return [float(place) for place in range(len(completions))]


def constant(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
    return [1.0] * len(completions)


def write_rows(work: Work, count: int, folder: Path, gsm8k: Path | None = None) -> Path:
    """For `count` steps. With `gsm8k`, a sampled work's examples and questions are that file's first rows."""
    numbers = range(work.batch_size * (1 if work.one_row or work.uneven else count))
    rows = _image_rows(numbers, folder) if work.has_images else [_text_row(work, number) for number in numbers]
    if gsm8k and work.system_examples and work.method == "grpo":
        problems = [json.loads(line) for line in gsm8k.read_text().splitlines()]
        worked = (
            f"Question: {each['question']}\nAnswer: {each['answer']}" for each in problems[: work.system_examples]
        )
        system, asked = "\n\n".join([_SYSTEM, *worked]), cycle(problems[work.system_examples :])
        rows = [row | {"system": system, "prompt": each["question"]} for row, each in zip(rows, asked, strict=False)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def _text_row(work: Work, number: int) -> dict[str, Any]:
    crates = 100 + 7 * number % 900, 100 + 13 * number % 900
    stories, chosen = work.story_repeats, _CHOSEN.format(*crates)
    if work.uneven:
        stories, words = _UNEVEN[number]
        chosen = " ".join(islice(cycle(chosen.split()), words))
    prompt = _STORY.format(*crates) * stories + _QUESTION
    prompt = _UNEVEN_QUESTIONS[number] if work.uneven and work.method == "grpo" else prompt
    examples = (f"{_STORY.format(n, n)}{_QUESTION} {_CHOSEN.format(n, n)}" for n in range(work.system_examples))
    system = "\n".join([_SYSTEM, *examples])
    if work.method == "sft":
        turns = {"system": system, "user": prompt, "assistant": chosen}
        return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}
    given = {"chosen": chosen, "rejected": _REJECTED.format(*crates)} if work.method == "dpo" else {"answer": ""}
    return {"system": system, "prompt": prompt, **given}


def _image_rows(numbers: range, folder: Path) -> list[dict[str, Any]]:
    from engine.tasks import formulas

    # The last of the buckets, which take turns, has the longest formulas.
    rows = formulas.splits()["train"]
    rows = [row for row in rows if row["bucket"] == rows[-1]["bucket"]]
    for number in numbers:
        rows[number]["image"].load().save(folder / f"{number}.png")
    prompt = "Write the LaTeX representation for this image."
    return [{"image": str(folder / f"{n}.png"), "prompt": prompt, "answer": rows[n]["text"]} for n in numbers]
