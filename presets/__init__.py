"""Ready-made sessions, as commented TOML, and the files they bring."""

from presets.catalogue import Preset, all_presets, find_toml, is_bundled, with_bundled_paths

__all__ = ["Preset", "all_presets", "find_toml", "is_bundled", "with_bundled_paths"]
