"""Writes a proposal as short, commented TOML, and the template of a reward of one's own."""

import os
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w

from engine.core.commands import command
from engine.core.control import Control
from engine.core.errors import InputError
from engine.settings import Settings
from engine.settings.keys import TABLES, Changes
from engine.settings.loading import PATH_OR_ID_KEYS
from sessions.formatting.wording import one_line
from sessions.new.answers import OWN, REWARDS
from sessions.new.proposal import Proposal
from sessions.new.recipe import OWN_FUNCTION, checked, recipe
from sessions.store.atomic import new_file

_COMMENTS = {
    "model.adapter": "It starts from that file's run.",
    "data.instruction": "It goes before each prompt.",
    "data.shots": "Solved problems before each question, which show the form of an answer.",
    "data.holdout": "Rows that are only evaluated on.",
    "data.eval_limit": "Held-out rows to evaluate on.",
    "data.image_splitting": "Several times faster. Small print may need true.",
    "data.template_options": "Thinking would need a far higher completion limit.",
    "method.max_completion_length": "In tokens, from the answers' lengths.",
    "train.steps": "To go on afterwards: tiller resume RUN --set train.steps=N",
    "train.batch_size": "Rows per step.",
    "train.replay": "Holds the model to its base on general prompts, so that it forgets less.",
    "train.eval_temperature": "Held-out rows are answered greedily.",
}
_TEMPLATE = f'''"""Scores the model's replies. To try it: tiller check FILE.toml --completion "a reply"."""


def {OWN_FUNCTION}(response: str, ground_truth) -> float | None:
    """Higher is better, and 1 counts as a pass. None leaves the reply unscored.

    `ground_truth` is the row's answer, or None. To get `prompt` or any column, add a parameter of that name.
    """
    if ground_truth is None:
        return float(response.strip().endswith("."))
    return float(str(ground_truth).strip().lower() in response.lower())
'''


def targets(to: Path | None, proposal: Proposal) -> list[Path]:
    """The files to write, in the order in which they run. `to` is the last of them, or their folder."""
    to = (to or Path()).expanduser()
    if to.is_dir():
        return [to / "sft.toml", to / f"{proposal.method.name}.toml"] if proposal.sft_first else [to / "run.toml"]
    if to.suffix != ".toml":
        raise InputError(f"--to {to}: give a name that ends in .toml, or a folder that exists.")
    return [to.with_stem(f"{to.stem}-sft"), to] if proposal.sft_first else [to]


def next_commands(proposal: Proposal, paths: list[Path]) -> list[str]:
    names = [f"./{path}" if str(path).startswith("-") else path for path in paths]
    check = ["--sample"] if proposal.method.needs.rewards and not proposal.sft_first else []
    return [command("tiller", "check", names[0], *check), command("tiller", "run", *names)]


def write_files(proposal: Proposal, paths: list[Path], control: Control) -> list[Path]:
    """All that it wrote. Nothing is written unless every run passes its check."""
    folder = paths[-1].parent.resolve()
    own_file = _unused_own_file(folder)
    runs = recipe(proposal, own_file)
    checked(proposal, runs, control)
    for place, (path, run) in enumerate(zip(paths, runs, strict=True)):
        earlier = {"model.adapter": str(folder / paths[0].name)} if place else {}
        about = f"{run['method.name']} on {Path(proposal.source.name).name}, written by `tiller new`."
        usage = f"In this folder: {next_commands(proposal, [Path(each.name) for each in paths])[-1]}"
        _write(path, f"# {one_line(about)}\n# {one_line(usage)}\n{_as_toml(run | earlier, folder)}")
    return [*paths, *_write_template(proposal, own_file)]


def settings_of(proposal: Proposal, control: Control) -> Settings:
    """For a run that needs no TOML file. The template of a reward goes into the working directory."""
    own_file = _unused_own_file(Path.cwd())
    settings = checked(proposal, recipe(proposal, own_file), control)[-1]
    _write_template(proposal, own_file)
    return settings


def toml_value(value: Any) -> str:
    """On one line."""
    if isinstance(value, dict):
        pairs = (tomli_w.dumps({key: 0}).removesuffix("0\n") + toml_value(each) for key, each in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()


def _as_toml(run: Changes, folder: Path) -> str:
    tables: dict[str, list[str]] = {table: [] for table in TABLES}
    for key, value in run.items():
        table, _, name = key.rpartition(".")
        if name == "function" and table == f"rewards.{value}":
            continue
        is_path = key in PATH_OR_ID_KEYS or name in ("file", "adapter", "model", "map")
        written = toml_value(_from(folder, value) if is_path and isinstance(value, str) else value)
        comment = REWARDS.get(value) if table.startswith("rewards.") and name == "name" else _COMMENTS.get(key)
        tables.setdefault(table, []).append(f"{name} = {written}" + (f"  # {comment}" if comment else ""))
    headers = {table: "\n[[rewards]]" if table.startswith("rewards.") else f"\n[{table}]" for table in tables}
    return "".join("\n".join([headers[table] * bool(table), *lines, ""]) for table, lines in tables.items() if lines)


def _from(folder: Path, name: str) -> str:
    """A path in the file's folder or in the working directory's becomes relative, so that both can be moved."""
    path, here = Path(name), Path.cwd()
    is_near = path.is_relative_to(folder) or (path.is_relative_to(here) and folder.is_relative_to(here))
    if not (path.is_absolute() and is_near):
        return name
    relative = os.path.relpath(path, folder)
    if relative.startswith("~"):
        return name
    # Without a suffix, it could be taken for a task or a hub id.
    return relative if relative.startswith("..") or path.suffix else f"./{relative}"


def _unused_own_file(folder: Path) -> Path:
    """Or a template that is still as it was written."""
    paths = (folder / f"{OWN_FUNCTION}{f'_{number}' * (number > 1)}.py" for number in count(1))
    return next(each for each in paths if not os.path.lexists(each) or _is_template(each))


def _is_template(path: Path) -> bool:
    return path.is_file() and path.read_bytes() == _TEMPLATE.encode()


def _write_template(proposal: Proposal, own_file: Path) -> list[Path]:
    if proposal.reward != OWN:
        return []
    _write(own_file, _TEMPLATE)
    return [own_file]


def _write(path: Path, text: str) -> None:
    with new_file(path) as file:
        file.write(text)
