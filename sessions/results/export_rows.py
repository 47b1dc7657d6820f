"""Stored groups as rows to train on, and metrics as a table."""

import csv
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import Any, TextIO

from engine.core.errors import InputError
from engine.core.records import Group, Message, RawPrompt, Rollout, as_turns
from engine.data.column_names import cell
from engine.data.images import looks_like_image
from engine.data.rows.columns import column_of
from engine.methods.success import PassRule
from engine.settings.tables import dotted
from sessions.formatting.transcripts import texts_of
from sessions.formatting.wording import one_line
from sessions.rollouts.rescoring import best_of, totals
from sessions.rollouts.search import has_tied
from sessions.store.atomic import new_file, new_folder
from sessions.store.home import command_on
from sessions.store.logs import Row
from sessions.store.session import Session


def export_table(
    session: Session, kind: str, target: Path, steps: tuple[int | None, int | None], least: float | None
) -> int:
    """The number of rows. The file appears only once it is whole."""
    if target.exists():
        raise InputError(f"{target} already exists. Choose another.")
    if kind != "csv" and not session.settings.method.scores_samples:
        raise InputError(f"--as {kind}: {session.settings.method.name} samples no completions to choose among.")
    with new_file(target) as file:
        if kind == "csv":
            write_metrics_csv(session, file)
            return session.steps_done
        rows = _with_images_beside(target, training_rows(session, steps, least, as_pairs=kind == "pairs"))
        if not (count := sum(bool(file.write(json.dumps(row) + "\n")) for row in rows)):
            raise InputError(
                f"--as {kind}: no group qualifies. One needs a completion that was not cut, reaches any --min-reward, "
                "and for a pair beats another. For sft it must pass, under the latest rewards or in --steps."
            )
    return count


def training_rows(
    session: Session, steps: tuple[int | None, int | None], least: float | None, as_pairs: bool
) -> Iterator[Row]:
    """Each group's best completion that passes, or for a pair its best and its worst. None is given twice.

    One that was cut is never the one to imitate, since the row would teach the model to stop there.
    """
    seen, rule = set(), None if as_pairs else _pass_rule(session, steps, least)
    was_edited_since = cache(partial(_was_edited_since, session))
    for group in _scored_groups(session, steps):
        if rule:
            passing = compress(group.rollouts, rule.passes(group))
            best = sorted(passing, key=lambda each: each.reward or 0, reverse=True)
            # A reward that was mended later may have passed wrong answers.
            if steps == (None, None) and was_edited_since(rule, group.reward_version):
                continue
        elif as_pairs and has_tied(group):
            continue
        else:
            best = [group.rollouts[index] for index in sorted(best_of(totals(group)))]
        chosen = next((each for each in best if _is_whole(each, group)), None)
        if chosen is None or (least is not None and (chosen.reward or 0) < least):
            continue
        responses = _pair(group, chosen) if as_pairs else {"completion": _response(chosen)}
        row = _asked(session, group) | responses
        if responses and (key := hash(json.dumps(row))) not in seen:
            seen.add(key)
            yield row | {"step": group.step, "reward": chosen.reward}


def _scored_groups(session: Session, steps: tuple[int | None, int | None]) -> Iterator[Group]:
    for group in map(Group.from_json, session.rollouts.between(*steps)):
        # A fork may begin with the steps of a method whose responses are the data's own, good or bad.
        if session.revision_at(group.step).settings.method.scores_samples and set(totals(group)) != {None}:
            yield group


def _pass_rule(session: Session, steps: tuple[int | None, int | None], least: float | None) -> PassRule | None:
    """Where no reward plainly says what is correct, `least` must."""
    # The rule depends only on which rewards score the same row, so one group of each kind will do.
    kinds = {
        frozenset(name for each in group.rollouts for name, score in each.rewards.items() if score is not None): group
        for group in _scored_groups(session, steps)
    }
    rule = session.success_candidates().among(list(kinds.values()))
    if rule is None and least is None:
        raise InputError(
            "--as sft: it is unclear which reward says that a completion is correct. Choose by total reward with "
            f"--min-reward, or name that reward: {command_on(session, 'resume', '--set', 'train.success=NAME')}"
        )
    return rule


def _was_edited_since(session: Session, rule: PassRule, version: int) -> bool:
    then, now = map(session.reward_definitions, (version, session.revision.reward_version))
    return any(then.get(each.reward) != now.get(each.reward) for each in rule.measures)


def write_metrics_csv(session: Session, file: TextIO) -> None:
    """A table within a row gives a column for each of its entries, and a list is written as JSON."""
    columns = dict.fromkeys(name for row in session.metrics_with_evaluations() for name in dotted(row))
    writer = csv.DictWriter(file, list(columns or ["step"]), lineterminator="\n")
    writer.writerow({name: _cell(name) for name in writer.fieldnames})
    for row in session.metrics_with_evaluations():
        writer.writerow({name: _cell(value) for name, value in dotted(row).items()})


def _with_images_beside(target: Path, rows: Iterator[Row]) -> Iterator[Row]:
    """Copied, and named from the file's folder, so that the rows hold no path of this machine."""
    beside, names = target.with_name(f"{target.stem}-images"), dict[Path, str]()
    with ExitStack() as stack:
        for row in rows:
            paths = list(map(Path, row.get("images", ())))
            if paths and not names:
                folder = stack.enter_context(new_folder(beside, mode=0o777))
            for path in paths:
                if path not in names:
                    names[path] = f"{len(names) + 1}{path.suffix}"
                    shutil.copyfile(path, folder / names[path])
            yield row | ({"images": [f"{beside.name}/{names[path]}" for path in paths]} if paths else {})


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # A spreadsheet would run it, if it began as a formula does.
        return one_line(f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value)
    return json.dumps(value) if isinstance(value, list) else value


def _pair(group: Group, chosen: Rollout) -> Row:
    worst = min((each for each in group.rollouts if each.counted_reward is not None), key=lambda each: each.reward or 0)
    differs = worst.messages != chosen.messages and worst.reward != chosen.reward
    return {"chosen": _response(chosen), "rejected": _response(worst)} if differs else {}


def _is_whole(rollout: Rollout, group: Group) -> bool:
    """A conversation may always run to the turn limit. With tools, the limit leaves a call unanswered."""
    has_ended = rollout.finish == "stop" or (rollout.finish == "turns" and not group.environment.get("tools"))
    own = [turn for turn in rollout.messages if turn["role"] == "assistant"]
    return has_ended and any(map(str.strip, texts_of(own)))


def _response(rollout: Rollout) -> str | list[Message]:
    return rollout.turns or rollout.completion


def _asked(session: Session, group: Group) -> Row:
    """With the system prompt and tools that the model had. Images are the originals, where the row names them."""
    data = session.revision_at(group.step).settings.data
    system = cell(group.columns, column_of("system", list(group.columns), data)) or data.system
    tools = cell(group.columns, column_of("tools", list(group.columns), data))
    tools = tools if isinstance(group.prompt, list) else None
    prompt = as_turns(group.prompt) if group.rollouts[0].turns else group.prompt
    tools = group.environment.get("tools") or tools
    extras = {"system": system, "tools": tools, "bucket": group.bucket, "images": _images(session, group)}
    return {"prompt": _without_image_sources(prompt), **{name: value for name, value in extras.items() if value}}


def _images(session: Session, group: Group) -> list[str]:
    for value in group.columns.values() if group.images else ():
        paths = value if isinstance(value, list) else [value]
        if len(paths) == len(group.images) and all(
            looks_like_image(each) and str(each).startswith("/") and Path(each).is_file() for each in paths
        ):
            return paths
    return list(map(str, session.image_paths(group)))


def _without_image_sources(prompt: RawPrompt) -> RawPrompt:
    def bare(content: Any) -> Any:
        if not isinstance(content, list):
            return content
        return [part if "text" in part else {"type": "image"} for part in content]

    return prompt if isinstance(prompt, str) else [turn | {"content": bare(turn["content"])} for turn in prompt]
