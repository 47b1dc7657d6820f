"""Sends an export's folder to the Hugging Face hub, once it is known to hold no path or secret of this machine."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError, Message, TillerError
from engine.core.events import Notice, Progress
from engine.core.records import Metrics
from engine.host.home import home
from engine.host.hub import in_background
from engine.host.secrets import without_secrets
from engine.settings.keys import flatten
from sessions.formatting.wording import describe_size
from sessions.store.session import Session

PREFIX = "hf://"
# Weights, and vocabularies, in which any text may be a token.
_NOT_SEARCHED = re.compile(r".*\.(safetensors|gguf|npz|model|tiktoken)|(tokenizer|vocab|merges)\.(json|txt)")


def repository_in(target: str) -> str | None:
    """None if it is a path. `Path` makes one slash of the two."""
    if not target.lower().startswith("hf:/"):
        return None
    if not (named := re.fullmatch(r"hf://?(\w[\w.-]*/\w[\w.-]*)/?", target, re.ASCII | re.IGNORECASE)):
        raise InputError(f"--to {target}: write a repository of the hub as {PREFIX}USER/NAME.")
    return named[1]


class Upload:
    """It asks the hub about the repository at once, so that a refusal comes before the long work."""

    def __init__(self, repository: str, may_be_public: bool) -> None:
        from huggingface_hub import HfApi  # Slow to import.
        from huggingface_hub.errors import RepositoryNotFoundError

        self._hub, self._repository = HfApi(), repository
        with self._explaining():
            try:
                self._is_new, self._is_private = False, bool(self._hub.model_info(repository).private)
            except RepositoryNotFoundError:
                self._is_new, self._is_private = True, not may_be_public
        if not (self._is_private or may_be_public):
            raise InputError(
                f"{PREFIX}{repository} exists and is public, so nothing was sent. "
                "Choose another name, or allow that with --public, or public=True in Python."
            )

    def send(self, session: Session, folder: Path, control: Control, confirm: Callable[[], bool]) -> Metrics:
        """It lists the files in notices, and then sends them if `confirm` says so."""
        from huggingface_hub import CommitOperationAdd

        files = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
        _check_contents(session, folder)
        about = f"{'a new' if self._is_new else 'the existing'} {'private' if self._is_private else 'PUBLIC'}"
        control.emit(Notice(f"These files will go to {PREFIX}{self._repository}, {about} repository:"))
        for name, size in files.items():
            control.emit(Notice(f"  {name}  {describe_size(size)}"))

        def commit() -> None:
            if self._is_new:
                self._hub.create_repo(self._repository, private=self._is_private)
            additions = [CommitOperationAdd(name, folder / name) for name in files]
            self._hub.create_commit(self._repository, additions, commit_message="Add a model trained with Tiller")

        if is_confirmed := confirm():
            with self._explaining():
                in_background(commit, lambda: Progress(Message("uploading {name}", name=self._repository)), control)
        url = f"{self._hub.endpoint}/{self._repository}"
        found = {"repository": self._repository, "url": url, "private": self._is_private, "files": files}
        return found | {"uploaded": is_confirmed}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except TillerError:
            raise
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            cause = without_secrets(" ".join(str(error).split()) or type(error).__name__)
            raise TillerError(
                f"{PREFIX}{self._repository}: the upload failed ({cause:.400}). "
                "Check the name and the connection, and that `hf auth login` has a token that may write."
            ) from error


def _check_contents(session: Session, folder: Path) -> None:
    """An export names no path by itself, but a system prompt or a model's own files may hold anything."""
    named = [Path(each) for each in flatten(session.settings.to_document()).values() if isinstance(each, str)]
    places = [session.folder.parent, home().resolve(), Path.home(), Path.cwd()]
    places += [path.parent for path in named if path.is_absolute()]
    for file in sorted(folder.iterdir()):
        text = "" if _NOT_SEARCHED.fullmatch(file.name) else file.read_text("utf-8", "replace")
        local = (place for place in places if place.name and re.search(rf"(?<![\w.]){re.escape(str(place))}/", text))
        found = "a secret" if without_secrets(text) != text else next((f"the path {each}" for each in local), None)
        if found:
            raise InputError(
                f"The export's {file.name} holds {found}, so nothing was sent. "
                "Export to a folder, mend that file, and send the folder with `hf upload --private`."
            )
