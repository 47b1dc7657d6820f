"""The largest inputs that are read. Each is far above what a run has a use for."""

MOST_ROW_CHARACTERS = 64_000_000
MOST_IMAGE_PIXELS = 250_000_000
MOST_TOML_BYTES = 4_000_000

ROW_TOO_LARGE = f"this row is longer than the limit of {MOST_ROW_CHARACTERS // 10**6} million characters"
