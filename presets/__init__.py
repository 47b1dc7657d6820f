"""Ready-made sessions, as commented TOML, and the files they bring."""

from presets.catalogue import (
    Preset,
    all_presets,
    bundled_path,
    by_purpose,
    find_toml,
    is_bundled,
    own_presets_folder,
    with_bundled_paths,
)

__all__ = [
    "Preset",
    "all_presets",
    "bundled_path",
    "by_purpose",
    "find_toml",
    "is_bundled",
    "own_presets_folder",
    "with_bundled_paths",
]
