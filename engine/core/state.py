"""What a checkpoint holds."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import mlx.core as mx

ARRAYS_FILE, VALUES_FILE = "arrays.safetensors", "values.json"


@dataclass(frozen=True)
class State:
    """Everything that changes as a run trains. It shares the trainer's arrays, so it is cheap to take."""

    arrays: dict[str, "mx.array"]
    values: dict[str, Any]

    def save(self, folder: Path) -> None:
        import mlx.core as mx

        with mx.stream(mx.cpu):  # A run must be able to save after its GPU has failed.
            mx.save_safetensors(str(folder / ARRAYS_FILE), self.arrays)
        (folder / VALUES_FILE).write_text(json.dumps(self.values))

    @classmethod
    def load(cls, folder: Path) -> "State":
        import mlx.core as mx

        arrays = mx.load(str(folder / ARRAYS_FILE))
        assert isinstance(arrays, dict)
        mx.eval(arrays)  # Reading is lazy, and the checkpoint may be pruned.
        return cls(arrays, json.loads((folder / VALUES_FILE).read_text()))


def under[Array](tree: str, arrays: dict[str, Array]) -> dict[str, Array]:
    """In order of name, so that sums over them round alike whether or not they came from a checkpoint."""
    return {name.removeprefix(f"{tree}/"): arrays[name] for name in sorted(arrays) if name.startswith(f"{tree}/")}
