"""Files of 8,000 sums for the addition student, of which a known share can teach it something."""

import json
from pathlib import Path

import engine  # noqa: F401  It gives MLX its BLAS, and so comes first.

# isort: split
import mlx.core as mx
from mlx import nn
from mlx.optimizers import Adam
from mlx_lm.models import llama

from engine.core.randomness import stream
from engine.host.device import prepare_device
from engine.settings.keys import Changes
from engine.tasks import addition, student
from engine.tasks.student import Row

STUDENT = Path(__file__).resolve().parents[1] / "presets" / "bundled" / "addition-student"
_FEW, _MANY, _HELD_OUT = 1600, 6400, 400
# The further course of the `solved` student: its steps, and its hard rows, too few to learn all of their kind from.
_LESSONS, _TAUGHT = 1500, 280


def longer(folder: Path) -> Changes:
    """Four rows in five have more digits than the student can add."""
    known = _known(student.MIDDLE_BUCKETS)
    return _settings(folder, known[:_FEW] + _drawn(["3+2", "4+2", "3+3", "4+3", "4+4"], _MANY), known[-_HELD_OUT:])


def same_length(folder: Path) -> Changes:
    """Every prompt has six characters. The student can add 12+34, and not 123+4 or 1+234."""
    known = _known(("2+2",))
    return _settings(folder, known[:_FEW] + _drawn(["3+1", "1+3"], _MANY), known[-_HELD_OUT:])


def useful(folder: Path) -> Changes:
    known = _known(student.MIDDLE_BUCKETS)
    return _settings(folder, known[: _FEW + _MANY], known[-_HELD_OUT:])


def solved(folder: Path) -> Changes:
    """A student that has been taught further solves the four rows in five that are 2+2 digits, and some of 3+2."""
    easy, hard = _known(("2+2",)), _drawn(["3+2"], _FEW + _TAUGHT + _HELD_OUT)
    if not (model := folder / "student").exists():
        _teach(model, easy[:_MANY], hard[_FEW:-_HELD_OUT])
    held_out = easy[-_HELD_OUT:] + hard[-_HELD_OUT:]
    return _settings(folder, easy[:_MANY] + hard[:_FEW], held_out) | {"model.name": str(model)}


def _teach(folder: Path, easy: list[Row], hard: list[Row]) -> None:
    prepare_device()
    network, tokenizer = llama.Model(llama.ModelArgs.from_dict(student.CONFIG)), student.build_tokenizer()
    network.load_weights(str(STUDENT / "model.safetensors"))
    gradient = nn.value_and_grad(network, lambda rows: -student.answer_logprobs(network, tokenizer, rows).mean())
    optimizer, random = Adam(1e-3), stream("solved")
    for step in range(_LESSONS):
        optimizer.learning_rate = 1e-3 * (1 - step / _LESSONS)
        rows = [easy[each] for each in random.integers(len(easy), size=62)]
        rows += [hard[each] for each in random.integers(len(hard), size=2)]
        optimizer.update(network, gradient(rows)[1])
        mx.eval(network.parameters(), optimizer.state)
    student.save(network, tokenizer, folder, student.CONFIG)


def _known(buckets: tuple[str, ...]) -> list[Row]:
    """Shuffled, with the rows that the student was never taught last."""
    splits = [[row for row in rows if row["bucket"] in buckets] for rows in addition.splits().values()]
    rows = [split[each] for split in splits for each in stream("sums").permutation(len(split))]
    return [{"prompt": row["prompt"], "answer": row["answer"]} for row in rows]


def _drawn(shapes: list[str], count: int) -> list[Row]:
    random, answers = stream("sums", *shapes), dict[str, str]()
    while len(answers) < count:
        a, b = (
            random.integers(10 ** (int(digits) - 1), 10 ** int(digits)) for digits in random.choice(shapes).split("+")
        )
        answers[f"{a}+{b}="] = str(a + b)
    return [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]


def _settings(folder: Path, train: list[Row], test: list[Row]) -> Changes:
    for name, rows in (("train", train), ("test", test)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model.name": str(STUDENT),
        "lora.rank": 0,
        "data.source": str(folder / "train.jsonl"),
        "data.eval_source": str(folder / "test.jsonl"),
        "method.name": "grpo",
        "method.max_completion_length": 6,
        "method.temperature": 1.0,
        "train.batch_size": 16,
        "train.learning_rate": 2e-4,
        "rewards.exact_match.function": "exact_match",
    }
