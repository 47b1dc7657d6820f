"""The README.md of an export. It may be published, so it gives the names of files and never their paths."""

import json
import re
from pathlib import Path

from engine.core.records import Metrics, as_turns
from engine.settings import DataSettings
from sessions.formatting.wording import content_text, describe_evaluation, describe_pass_at_k, one_line, printable
from sessions.store.session import Session

FILE = "README.md"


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
        "Started from": _name(model.adapter or ""),
        "Method": f"{method.name}, {step} steps of {train.batch_size} rows, learning rate {train.learning_rate:g}",
        "Trained weights": f"LoRA of rank {lora.rank} and alpha {lora.alpha:g}" if lora.rank else "all of them",
        "Data": ", ".join(map(_name, sources)) + (f" ({session.training_rows} rows)" if session.training_rows else ""),
        "Map": _name(settings.data.map or ""),
        "Rewards": ", ".join(f"{name} × {weight:g}" for name, weight in settings.reward_weights),
        "Images": describe_images(settings.data),
        "Replies also stop at": ", ".join(map(json.dumps, method.sampling.stop or ())) if method.sampling else "",
    }
    system = system_prompt_of(session, step)
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in about.items()), "---"]),
        f"# {_code(session.name)}\n\nThis model was trained with Tiller, on MLX.",
        "\n".join(f"- {name}: {_code(value)}" for name, value in facts.items() if value),
        f"## System prompt\n\nIt was trained with this one, so use it too.\n\n{_fenced(system)}" if system else "",
        f"## Held-out figures\n\n{_figures(session, step)}",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _figures(session: Session, step: int) -> str:
    """Of the start, and of this step or else the last evaluation before it. Each says which it is."""
    rows = [row for row in session.evaluation_rows() if row["step"] <= step]
    is_edited = len({row["reward_version"] for row in rows}) > 1
    lines = []
    for row in rows[:1] + rows[1:][-1:]:
        version = f" (rewards v{row['reward_version']})" if is_edited else ""
        lines.append(f"step {row['step']}{version}, {row.get('rows')} rows: {describe_evaluation(row)}")
    for result in (each for each in session.results.rows() if each["step"] == step):
        lines += [f"{_name(result['data'] or 'held-out')}, {result['rows']} rows: {describe_evaluation(result)}"]
        lines += [f"  {line}" for line in describe_pass_at_k(result)]
    return _fenced("\n".join(lines)) if lines else "This step was not evaluated."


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
