"""The README.md of an export. It may be published, so it gives the names of files and never their paths."""

import json
import re
from pathlib import Path

from engine.core.records import Metrics, as_turns
from engine.settings import DataSettings
from sessions.editing.earlier_runs import describe_start
from sessions.formatting.wording import (
    content_text,
    describe_changes,
    describe_evaluation,
    describe_pass_at_k,
    one_line,
    printable,
)
from sessions.store.scores import held_out_scores
from sessions.store.session import Session

FILE = "README.md"
# These overrides only say how a file was read, and how much of it was sampled.
_OF_ANY_TEST = ("train.eval_samples", "train.eval_temperature", "data.eval_limit", "data.columns.", "data.map")


def system_prompt_of(session: Session, step: int) -> str | None:
    """The one that all of a step's prompts had, whether it came from `data.system`, the rows or the map."""
    usual = session.revision_at(step).settings.data.system
    prompts = [as_turns(group.prompt) for group in session.groups(max(1, step))]
    own = {content_text(turns[0]["content"]) if turns and turns[0]["role"] == "system" else usual for turns in prompts}
    return own.pop() if len(own) == 1 else usual


def describe_images(data: DataSettings) -> str:
    """Empty if the model's own processor decides."""
    shrunk = [f"shrunk to at most {data.max_pixels:,} pixels"] if data.max_pixels else []
    return " and ".join(shrunk if data.image_splitting else [*shrunk, "not split into tiles"])


def model_card(session: Session, step: int, library: str = "mlx") -> str:
    settings = session.revision_at(step).settings
    model, lora, method, train = settings.model, settings.lora, settings.method, settings.train
    sources = [part.source for part in settings.data.parts().values()]
    about: Metrics = {"library_name": library, "tags": ["tiller", "mlx", method.name]}
    about |= {"base_model": model.name} if _is_on_hub(model.name) else {}
    about |= {"datasets": on_hub} if (on_hub := list(filter(_is_on_hub, sources))) else {}
    at_commit = f" at {commit}" if (commit := session.commits.get(model.hub_key)) else ""
    quantised = f", quantised to {model.quantize} bits" if model.quantize else ""
    facts = {
        "Base model": _name(model.name) + at_commit + quantised,
        "Started from": describe_start(session) if model.adapter else "",
        "Method": f"{method.name}, {step} steps of {train.batch_size} rows, learning rate {train.learning_rate:g}",
        "Trained weights": f"LoRA of rank {lora.rank} and alpha {lora.alpha:g}" if lora.rank else "all of them",
        "Data": ", ".join(map(_name, sources)) + (f" ({session.training_rows} rows)" if session.training_rows else ""),
        "Map": _name(settings.data.map or ""),
        "Rewards": ", ".join(f"{name} × {weight:g}" for name, weight in settings.reward_weights),
        "Images": describe_images(settings.data),
        "Replies also stop at": ", ".join(map(json.dumps, method.sampling.stop or ())) if method.sampling else "",
    }
    system, task = system_prompt_of(session, step), settings.data.instruction
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in about.items()), "---"]),
        f"# {_code(session.name)}\n\nThis model was trained with Tiller, on MLX.",
        "\n".join(f"- {name}: {_code(value)}" for name, value in facts.items() if value),
        f"## System prompt\n\nIt was trained with this one, so use it too.\n\n{_fenced(system)}" if system else "",
        f"## Instruction\n\nPut this and an empty line before each prompt.\n\n{_fenced(task)}" if task else "",
        f"## Result\n\n{_result(session, step)}",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _result(session: Session, step: int) -> str:
    """One: the latest test of this step under the run's own settings, or else the run's evaluation, or any test."""
    tests = [each for each in session.results.rows() if each["step"] == step]
    plain = [each for each in tests if all(key.startswith(_OF_ANY_TEST) for key in each.get("overrides", ()))]
    evaluations = [row for row in session.evaluation_rows() if row["step"] <= step and "rows" in row]
    is_evaluated = evaluations and evaluations[-1]["step"] == step
    if not (found := plain or (evaluations if is_evaluated else tests or evaluations)):
        return "This step was not evaluated."
    result = found[-1]
    is_alike = all(found[0].get(key) == result.get(key) for key in ("reward_version", "prompts", "temperature"))
    start = result.get("start") or (found[0] if found[0]["step"] == 0 and is_alike else None)
    rows = f"rows of {_code(_name(result['data']))}" if result.get("data") else "held-out rows"
    said = [f"Step {result['step']} was evaluated on {result['rows']} {rows}."]
    if result["step"] != step:
        said.append(f"The exported step, {step}, was not.")
    if result.get("trained_rows"):
        said.append(f"It had been trained on {result['trained_rows']} of them.")
    if overrides := result.get("overrides"):
        shown = {key: "…" if "/" in str(value) else value for key, value in overrides.items()}  # It may be a path.
        said.append(f"The test overrode {_code(describe_changes(shown))}.")
    said.append(f"The baseline is {_code(describe_start(session))}, which the run began with.")
    baseline = describe_evaluation(start) if start else _first_score(session, result["step"])
    if not baseline:
        said.append("It has no figure on the same terms.")
    lines = [f"baseline: {baseline}"] if baseline else []
    lines.append(f"step {result['step']}: {describe_evaluation(result)}")
    lines += describe_pass_at_k(result) if "start" in result else []
    return f"{' '.join(said)}\n\n{_fenced('\n'.join(lines))}"


def _first_score(session: Session, step: int) -> str:
    """pass@1 still compares after an edit of other rewards."""
    scores = held_out_scores(session)
    values = {point.step: point.value for point in scores.points}
    return f"{scores.figure} {values[0]:.2f}" if {0, step} <= values.keys() else ""


def _is_on_hub(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def _name(name: str) -> str:
    return name if _is_on_hub(name) or not name else Path(name).name


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks, gap = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{gap}{one_line(text)}{gap}{ticks}"


def _fenced(text: str) -> str:
    return f"{_ticks(text, 3)}text\n{printable(text)}\n{_ticks(text, 3)}"
