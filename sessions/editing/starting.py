"""Makes the folders of new runs, be they sessions or sweeps, and takes them back if they never train."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from engine.core.commands import command
from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.host.partials import partial_of
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.loading import changed
from engine.settings.sweeps import arms_of
from sessions.editing.chains import wait_for
from sessions.editing.earlier_runs import ADAPTER, Mention, load_run_settings, mentions, written_in
from sessions.store.atomic import new_folder
from sessions.store.home import remember, unused_folder
from sessions.store.revisions import first_revision
from sessions.store.session import Session
from sessions.store.sweep import Run, Sweep, sessions_of
from sessions.store.writer import Writer, create_session, is_unstarted

# The SFT before a run on rewards. It only has to bring the model to where some of its samples succeed.
SFT_FIRST: Changes = {
    "train.steps": 64,
    "train.batch_size": 4,
    "train.learning_rate": 1e-3,
    "train.lr_schedule": "cosine",
    "train.warmup_ratio": 0.1,
    "train.eval_every": 32,
}
# At its default rate, the later run would undo what SFT has taught.
AFTER_SFT: Changes = {"train.learning_rate": 5e-5}
_OF_THE_LATER_RUN = ("epochs", "min_learning_rate", "warmup_steps")


def create_runs(
    tomls: list[Path], changes: Changes | None = None, folder: Path | None = None, control: Control | None = None
) -> list[Run]:
    """All or none. One that names an earlier file as its adapter, or as another model, waits for that file's run."""
    with discarded_on_error(folder) as made:
        for number, toml in enumerate(tomls):
            own, awaited = dict(changes or {}), dict[str, Session]()
            for key, mention in mentions(own, written_in(toml), toml.parent).items():
                if earlier := _earlier_run(key, mention, list(zip(tomls, made, strict=False)), control or Control()):
                    awaited[key] = earlier
                elif key in own and mention.file in [each.resolve() for each in tomls[number:-1]]:
                    del own[key]  # It is for the later files.
            settings = load_run_settings(toml, own, awaited)
            made.append(create_run(settings, folder or unused_folder(toml.stem), toml))
            wait_for(made[-1], awaited)
            if toml.is_dir() and control and (repeated := Session(toml)).revision.first_step:
                control.emit(Notice(f"{repeated.name} was edited. This run has its final settings from the start."))
    return made


def sft_before(settings: Settings) -> Settings:
    """The run that teaches the rows' own responses or answers first. It has the same held-out rows and rewards."""
    if not settings.method.scores_samples:
        raise InputError(f"--sft-first: {settings.method.name} does not learn from rewards, so it needs no SFT first.")
    if settings.environment:
        raise InputError(
            "--sft-first: an environment has no worked episodes to learn from. Train sft on a file of some, "
            "and give that run as model.adapter."
        )
    unset: Changes = {f"train.{key}": None for key in _OF_THE_LATER_RUN} | {"sweep": None}
    if settings.train.success not in [reward.name for reward in settings.rewards]:
        unset["train.success"] = None
    # These rates are for LoRA.
    own_rate: Changes = {} if settings.lora.rank else {"train.learning_rate": settings.train.learning_rate}
    return changed(settings, {"method.name": "sft"} | unset | SFT_FIRST | own_rate)


def create_sft_first(settings: Settings, folder: Path, source: Path | None = None) -> list[Run]:
    """The run of `sft_before`, beside `folder`, and then the run itself, which waits for it."""
    with discarded_on_error(folder) as made:
        names = (f"{folder.name}-sft" + (f"-{number}" if number > 1 else "") for number in count(1))
        beside = next(each for name in names if not (each := folder.parent / name).exists())
        made.append(first := create_session(sft_before(settings), beside))
        is_default = settings.lora.rank and settings.train.learning_rate == settings.method.default_learning_rate(True)
        later = changed(settings, {ADAPTER: str(first.folder)} | (AFTER_SFT if is_default else {}))
        made.append(create_run(later, folder, source))
        wait_for(made[-1], {ADAPTER: first})
    return made


@contextmanager
def discarded_on_error(chosen: Path | None) -> Iterator[list[Run]]:
    """Of the runs put in the list, those that never began. A `chosen` folder that was there is left, empty."""
    made, kept = list[Run](), chosen.resolve() if chosen and chosen.is_dir() else None
    try:
        yield made
    except InputError:
        for run in made:
            discard_unstarted_run(run, keep_folder=run.folder == kept)
        raise


def create_run(settings: Settings, folder: Path, source: Path | None = None) -> Run:
    """All of a sweep's sessions are made at once, so they share one version of the reward files."""
    if not settings.sweep:
        return create_session(settings, folder, source)
    if Sweep(folder).path.exists():
        raise InputError(
            f"{folder} is already a sweep. Use `{command('tiller', 'resume', folder)}`, or another folder."
        )
    arms = arms_of(settings)
    with new_folder(folder) as partial:
        for arm in arms:
            (partial / arm.name).mkdir(0o700)
            with Writer(Session(partial / arm.name)) as writer:
                writer.commit(first_revision(arm.settings), "created")
                if source and source.is_dir():
                    writer.record_repeat(Session(source))
        Sweep(partial).describe(list(settings.sweep), [arm.name for arm in arms])
    remember(sweep := Sweep(folder))
    return sweep


def discard_unstarted_run(run: Run, keep_folder: bool = False) -> bool:
    """`keep_folder` leaves it empty, as the user gave it."""
    if unstarted := run.folder.is_dir() and all(map(is_unstarted, sessions_of(run))):
        with partial_of(run.folder) as hidden:
            run.folder.rename(hidden)
        if keep_folder:
            run.folder.mkdir()
    return unstarted


def _earlier_run(key: str, mention: Mention, queued: list[tuple[Path, Run]], control: Control) -> Session | None:
    """The last that the mention names: by its file, by that file's stem, or by the name that it has just been given."""
    for toml, run in reversed(queued):
        is_folder = any(path.resolve() == run.folder for path in mention.paths)
        if not (is_folder or mention.name in (toml.stem, run.name) or mention.file == toml.resolve()):
            continue
        if isinstance(run, Sweep):
            raise InputError(f"{key}: {toml.name} is a sweep. Run it first, and then name one of its runs.")
        if not run.settings.method.needs.model:
            raise InputError(f"{key}: {toml.name} trains no language model.")
        return run
    if queued and (older := mention.session()) and older.source in [toml.resolve() for toml, _ in queued]:
        advice = f"To start from the new one, name its file: {older.source}"
        control.emit(Notice(f"{key}: {older.name} is an earlier run, and not the one in this queue. {advice}"))
    return None
