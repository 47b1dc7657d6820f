"""What the preview says of a session or of settings, in the screen's language."""

from engine.settings import Settings
from engine.settings.loading import other_models
from sessions.compare.summary import Summary
from sessions.formatting.wording import describe_size, number
from sessions.store.session import RunState, Session
from tui.library.table import FIGURES
from tui.widgets.language import retell, say


def place_of(session: Session) -> str:
    state, steps = say(session.status().state), session.settings.train.steps
    return say("{state} at step {step} of {steps}", state=state, step=session.steps_done, steps=steps)


def session_facts(summary: Summary) -> dict[str, str]:
    session, status = summary.session, summary.status
    facts = {say("state"): place_of(session), say("note"): summary.note}
    facts[say("why")] = retell(status.reason) * (status.state is not RunState.FINISHED)
    if origin := session.fork_point:
        facts[say("fork of")] = say("{name} at step {step}", name=origin[0].name, step=origin[1])
    if last := summary.last:
        scores, best = summary.held_out, summary.best or last
        name = say(FIGURES.get(scores.figure, scores.figure)) + (f" ({scores.success})" if scores.success else "")
        facts[say("held-out")] = say(
            "{name} {value} at step {step}, best {best} at {best_step}",
            name=name,
            value=number(last.value),
            step=last.step,
            best=number(best.value),
            best_step=best.step,
        )
    facts |= settings_facts(session.settings) | {
        say("size"): describe_size(summary.size),
        say("folder"): str(session.folder),
    }
    return {name: value for name, value in facts.items() if value}


def settings_facts(settings: Settings) -> dict[str, str]:
    method, train = settings.method, settings.train
    rate = say("rate {rate:g}", rate=train.learning_rate)
    alone = {say("method"): f"{method.name}, {say(settings.subject)}, {rate}", say("steps"): str(train.steps)}
    facts = (_of_model(settings, rate) if method.needs.model else alone) | {
        say("rewards"): ", ".join(f"{name} × {weight:g}" for name, weight in settings.reward_weights),
        say("sweep"): "; ".join(
            f"{key}: {', '.join(map(str, values))}" for key, values in (settings.sweep or {}).items()
        ),
    }
    return {name: value for name, value in facts.items() if value}


def _of_model(settings: Settings, rate: str) -> dict[str, str]:
    method, train, lora, curriculum = settings.method, settings.train, settings.lora, settings.curriculum
    has_one_bandit = curriculum and "curriculum.mode" not in (settings.sweep or {})
    bandit = f", {say('{mode} bandit', mode=curriculum.mode)}" if curriculum and has_one_bandit else ""
    weights = [say("LoRA rank {rank}", rank=lora.rank) if lora.rank else say("all weights")]
    weights += [say("vision and language" if lora.language else "vision only")] * lora.vision
    counts = {"steps": train.steps, "rows": train.batch_size, "copies": method.sampling and method.sampling.copies}
    return {
        say("model"): settings.model.name,
        **{say(key.removeprefix("method.").replace("_", " ")): name for key, name in other_models(settings).items()},
        say("data"): settings.data.label + bandit,
        say("method"): ", ".join([method.name, *weights, rate]),
        say("steps"): say(
            "{steps}, each of {rows} × {copies} completions"
            if method.scores_samples
            else "{steps}, in batches of {rows}",
            **counts,
        ),
    }
