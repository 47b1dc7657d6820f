"""The general check: how the policy answers the bundled prompts, beside its base."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import batched
from statistics import fmean
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Progress
from engine.core.intervals import direction, paired_interval, wilson_interval
from engine.core.records import Metrics, RawPrompt, finite
from engine.general.asking import Reply
from engine.general.base import Base
from engine.general.drift import summed_kl
from engine.general.prompts import Item, check_items, is_repeating
from engine.tokens.prompt import Prompt

_REPLY_TOKENS, _OWN_REPLY_TOKENS, _THINKING_TOKENS = 40, 200, 1024
# Prompts are answered this many at a time, and the drift is measured on one in so many.
_LOT, _OWN_LOT, _DRIFT_EVERY = 50, 16, 4
_FEWEST_PROMPTS = 50
_SIDES = ("before", "after")
# The figures that can make a model worse, and the way that each then moves. A longer reply need be no worse.
_WORSE_IF = {"accuracy": -1, "empty": 1, "repeating": 1}
# The chance of calling any kind worse by luck, which is that of one end of a 95% interval.
_FALSE_ALARMS = 0.025


def run_check(base: Base, control: Control) -> Metrics | None:
    """None if the model can read too few of the prompts. The state of the policy does not change."""
    items = check_items()
    encoded = ((item, base.asker.question(item.prompt, _REPLY_TOKENS)) for item in items)
    asked = sorted(((item, prompt) for item, prompt in encoded if prompt), key=lambda each: len(each[1]))
    if len(asked) < _FEWEST_PROMPTS:
        return None
    own_lots, found = control.ranks.own(list(batched(asked, _LOT))), []
    for number, lot in enumerate(own_lots):
        control.emit(Progress("the general check", number * _LOT * control.ranks.size, len(asked)))
        found.append(_answer_lot(base, dict(lot), control))
    lots, order = control.ranks.gather(found), {item.prompt: number for number, item in enumerate(items)}
    rows = sorted((row for lot in lots for row in lot["rows"]), key=lambda row: order[row["prompt"]])
    kl = finite(sum(lot["kl"] for lot in lots) / sum(lot["tokens"] for lot in lots))
    return summary(rows) | {"kl": kl and max(kl, 0.0), "skipped": len(items) - len(rows)}


def _answer_lot(base: Base, lot: dict[Item, Prompt], control: Control) -> dict[str, Any]:
    asker, prompts, is_unchanged = base.asker, list(lot.values()), base.is_the_policy()
    before = base.replies(prompts, _REPLY_TOKENS, control, _THINKING_TOKENS)
    after = before if is_unchanged else asker.write(base.policy, prompts, _REPLY_TOKENS, control.poll, _THINKING_TOKENS)

    def judged(item: Item, reply: Reply) -> Metrics:
        text, answer = asker.text(lot[item], reply), asker.answer(lot[item], reply)
        flaws = {"empty": not (answer or reply.is_cut), "cut": reply.is_cut, "repeating": is_repeating(answer)}
        return {"text": text, "accuracy": item.accepts(answer), **flaws}

    rows = [
        {"prompt": item.prompt, "kind": item.kind, "answer": item.answers[0]}
        | {"before": judged(item, then), "after": judged(item, now)}
        for item, then, now in zip(lot, before, after, strict=True)
    ]
    if is_unchanged:
        return {"rows": rows, "kl": 0.0, "tokens": 1}
    openings = [Reply(each.token_ids[:_REPLY_TOKENS], each.is_cut) for each in before[::_DRIFT_EVERY]]
    sequences = base.sequences(prompts[::_DRIFT_EVERY], openings, control)
    tokens = sum(len(each.reply) for each in sequences)
    return {"rows": rows, "kl": summed_kl(base.policy, sequences, control), "tokens": tokens}


def summary(rows: list[Metrics]) -> Metrics:
    """Each row has its prompt's `kind`, and how the reply `before` and the one `after` were judged."""

    def share(among: list[Metrics], side: str, figure: str) -> float:
        return fmean(row[side][figure] for row in among)

    def figures(side: str) -> Metrics:
        flaws = {flaw: share(rows, side, flaw) for flaw in ("empty", "cut", "repeating")}
        return {"accuracy": wilson_interval(share(rows, side, "accuracy"), len(rows)), **flaws}

    def turned(right: str, wrong: str) -> list[Metrics]:
        changed = (row for row in rows if row[right]["accuracy"] and not row[wrong]["accuracy"])
        return [row | {side: row[side]["text"] for side in _SIDES} for row in changed]

    changes = {name: paired_interval([row["after"][name] - row["before"][name] for row in rows]) for name in _WORSE_IF}
    worse_in = [name for name, sign in _WORSE_IF.items() if direction(changes[name]) == sign]
    kinds = {kind: [row for row in rows if row["kind"] == kind] for kind in dict.fromkeys(row["kind"] for row in rows)}
    lost, gained = turned("before", "after"), turned("after", "before")
    losses, gains = (Counter(row["kind"] for row in each) for each in (lost, gained))
    # A gain in one kind must not hide a loss in another.
    worse_kinds = [kind for kind in kinds if _chance_of(losses[kind], gains[kind]) < _FALSE_ALARMS / len(kinds)]
    return {
        "worse": bool(worse_in or worse_kinds),
        "worse_in": worse_in,
        "worse_kinds": worse_kinds,
        "prompts": len(rows),
        **{side: figures(side) for side in _SIDES},
        "change": changes["accuracy"],
        "by_kind": {
            kind: {"prompts": len(own)} | {side: share(own, side, "accuracy") for side in _SIDES}
            for kind, own in kinds.items()
        },
        "lost": lost,
        "gained": gained,
    }


def _chance_of(losses: int, gains: int) -> float:
    """The sign test: that of so many losses or more, if each changed reply were as likely a gain."""
    changed = losses + gains
    return float(sum(math.comb(changed, count) for count in range(losses, changed + 1)) / 2**changed)


def side_by_side(base: Base, asked: Sequence[RawPrompt], control: Control) -> list[Metrics]:
    """Both models' replies to the user's own prompts. A conversation is shown by its last message."""
    asker, shown = base.asker, dict[Prompt, str]()
    for number, each in enumerate(asked, 1):
        if not (prompt := asker.encode(each, room=1)):
            raise InputError(
                f"--prompts: prompt {number} does not fit the model's tokenizer or its context. Remove it."
            )
        shown[prompt] = each if isinstance(each, str) else each[-1]["content"]
    rows = list[Metrics]()
    for lot in map(list, batched(shown, _OWN_LOT)):
        control.emit(Progress("answering your prompts", len(rows), len(shown)))
        before = base.replies(lot, _OWN_REPLY_TOKENS, control, _THINKING_TOKENS)
        after = asker.write(base.policy, lot, _OWN_REPLY_TOKENS, control.poll, _THINKING_TOKENS)
        for prompt, *replies in zip(lot, before, after, strict=True):
            texts = (asker.text(prompt, reply) + "…" * reply.is_cut for reply in replies)
            rows.append({"prompt": shown[prompt], **dict(zip(_SIDES, texts, strict=True))})
    return rows
