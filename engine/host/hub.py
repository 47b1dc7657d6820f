"""Downloads from the Hugging Face hub, with progress, in a process whose stderr may not be a file."""

import io
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import tqdm.std
from tqdm.auto import tqdm as Bar

from engine.core.control import Control
from engine.core.errors import NO_ROOM, InputError, Message, TillerError
from engine.core.events import Progress

# tqdm's own lock starts a helper process, which fails when stderr has no descriptor, as inside the app.
tqdm.std.tqdm.set_lock(threading.RLock())


class SilentBar(Bar):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})


def in_background[Result](work: Callable[[], Result], progress: Callable[[], Progress], control: Control) -> Result:
    """Run a blocking download on another thread, so that this one can report progress and be stopped."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # An executor's thread would keep the process from ending.
    while not outcome.done():
        control.emit(progress())
        control.poll()
        wait([outcome], 0.1)
    return outcome.result()


def download_model(name: str, patterns: list[str], control: Control, revision: str | None = None) -> Path:
    # Slow to import, and the app's first screen has no need of it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, RevisionNotFoundError

    byte_bars: list[Any] = []
    abandoned = threading.Event()

    class WatchedBar(SilentBar):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            if kwargs.get("unit") == "B":
                byte_bars.append(self)

        def update(self, n: float | None = 1) -> bool | None:
            if abandoned.is_set():
                raise TillerError("The download was stopped.")
            return super().update(n)

    def progress() -> Progress:
        done, total = max(((int(bar.n), int(bar.total or 0)) for bar in byte_bars), default=(0, 0))
        if total < 10**6:
            return Progress(Message("looking up {name}", name=name))
        return Progress(Message("downloading {name} (MB)", name=name), done // 10**6, total // 10**6)

    try:
        return in_background(
            lambda: Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=WatchedBar)),
            progress,
            control,
        )
    except RevisionNotFoundError as error:
        raise InputError(
            f"model.name: {name} has no revision '{revision}' on the hub. Check model.revision."
        ) from error
    except (OSError, HFValidationError) as error:
        raise unreachable("model.name", name, error) from error
    finally:
        abandoned.set()


def tensor_types(name: str, file: str, commit: str) -> set[str]:
    """Such as `BF16`, from the header alone of one of a model's files. It is empty if the hub does not give that."""
    from huggingface_hub import parse_safetensors_file_metadata

    try:
        return set(parse_safetensors_file_metadata(name, file, revision=commit).parameter_count)
    except Exception:  # The hub's client lets its HTTP library's errors through, and this only sharpens an estimate.
        return set()


def unreachable(key: str, name: str, error: Exception) -> InputError:
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        from huggingface_hub.constants import HF_HUB_CACHE

        return InputError(
            f"{key}: the disk is full, so '{name}' could not be fetched into {HF_HUB_CACHE}. Free some space."
        )
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return InputError(
        f"{key}: '{name}' is not on this machine and could not be fetched from the hub ({cause}). "
        "Check the name and the connection; a gated one needs `hf auth login`."
    )
