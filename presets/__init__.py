"""Ready-made sessions, as commented TOML, and the files they bring, which settings name as `bundled:NAME`."""

import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from engine.core.commands import command
from engine.core.errors import InputError, nearest
from engine.data.formats.text_formats import DATA_SUFFIXES, suffix_of
from engine.host.home import home
from engine.settings import Settings
from engine.settings.loading import BUNDLED_PREFIX, PATH_OR_ID_KEYS, read_toml_text, with_paths_moved

_FOLDER = Path(__file__).resolve().parent
# Stored sessions name these files, so a released one must never change. Add another under a new name.
_BUNDLED = _FOLDER / "bundled"
PURPOSES = (
    *("First steps", "Learn from rewards", "Read images", "Learn from examples and preferences", "Experiments"),
    "Your own",
)
_FACT = re.compile(r"^(Purpose|Download): *(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Preset:
    name: str
    path: Path
    description: str
    purpose: str = PURPOSES[-1]
    download: str = ""

    @property
    def summary(self) -> str:
        return self.description.split("\n")[0]


def all_presets() -> list[Preset]:
    """Tiller's, then the user's own. One of those keeps its name even if a later version brings the same."""
    own = sorted(own_presets_folder().glob("*.toml"), key=lambda path: path.stem)
    bundled = sorted(_FOLDER.rglob("*.toml"), key=lambda path: path.stem)
    return list(map(_described, [*bundled, *own]))


def by_purpose(presets: list[Preset]) -> list[Preset]:
    """The user's own come last, under any purposes that they state."""
    order = list(dict.fromkeys([*PURPOSES, *(preset.purpose for preset in presets)]))
    return sorted(presets, key=lambda preset: order.index(preset.purpose))


def own_presets_folder() -> Path:
    return home() / "presets"


def find_toml(preset_or_path: str) -> Path:
    presets = {preset.name: preset.path for preset in all_presets()}
    path = Path(preset_or_path).expanduser()
    if path.is_file() and not _is_data(path):
        return path
    if preset_or_path in presets:
        return presets[preset_or_path]
    if (path / "session.toml").is_file():
        raise InputError(f"{path} is a session. Continue it with `{command('tiller', 'resume', path)}`.")
    if _is_data(path):
        raise InputError(f"{path} is data, and a run needs settings. `{command('tiller', 'new', path)}` writes them.")
    raise InputError(
        f"'{preset_or_path}' is neither a TOML file nor a preset. "
        f"The nearest preset is {nearest(path.stem, presets)}; `tiller presets` lists them."
    )


def is_bundled(path: Path) -> bool:
    return path.is_relative_to(_FOLDER)


def with_bundled_paths(settings: Settings) -> Settings:
    """Sessions keep the `bundled:` names, which outlast a reinstall. The engine gets paths."""
    return with_paths_moved(settings, lambda key, name: bundled_path(name) if key in PATH_OR_ID_KEYS else name)


def bundled_path(name: str) -> str:
    """Any other name stays as it is."""
    return str(_BUNDLED / name.removeprefix(BUNDLED_PREFIX)) if name.startswith(BUNDLED_PREFIX) else name


def _is_data(path: Path) -> bool:
    if path.is_dir():
        files = (each for each in path.iterdir() if suffix_of(each) in DATA_SUFFIXES)
        return any(re.match("train|metadata", file.name) for file in files)
    return path.is_file() and suffix_of(path) in (*DATA_SUFFIXES, ".zip")


def _described(path: Path) -> Preset:
    """By its opening comment, with each paragraph on one line."""
    try:
        written = read_toml_text(path)
    except InputError as error:  # A user's own, which must not hide the others.
        return Preset(path.stem, path, str(error))
    lines = takewhile(lambda line: line.startswith("#"), written.splitlines())
    text = "\n".join(line.removeprefix("#").strip() for line in lines)
    facts, paragraphs = dict(_FACT.findall(text)), _FACT.sub("", text).strip().split("\n\n")
    description = "\n\n".join(paragraph.replace("\n", " ") for paragraph in paragraphs)
    return Preset(path.stem, path, description, facts.get("Purpose") or PURPOSES[-1], facts.get("Download", ""))
