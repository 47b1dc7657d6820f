"""The program that runs the user's `data.map`. Like that of the rewards, it imports nothing of Tiller's."""

import base64
import inspect
import io
import json
import os
import runpy
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

BYTES = "\0bytes"


def from_json(value: dict[str, Any]) -> Any:
    """An embedded image is given as PIL's, as `datasets` gives it."""
    if BYTES in value:
        return base64.b64decode(value[BYTES])
    if value.keys() != {"bytes", "path"} or not isinstance(value["bytes"], bytes):
        return value
    from PIL import Image

    image = Image.open(io.BytesIO(value["bytes"]))
    image.info[BYTES] = id(image), value
    return image


def as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {BYTES: base64.b64encode(value).decode()}
    if hasattr(value, "getpixel"):
        identity, original = value.info.get(BYTES, (None, None))
        if identity == id(value) and value.readonly:  # It was never decoded, so it cannot have changed.
            return original
        value.save(encoded := io.BytesIO(), "PNG")
        return {"bytes": encoded.getvalue(), "path": None}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike) or hasattr(value, "isoformat"):
        return str(value)
    raise TypeError(f"it returned a {type(value).__name__}, which is not text, a number, a list, a table or an image")


def apply(function: Callable[..., Any], row: dict[str, Any], index: int) -> str:
    """A function of two parameters is given the index too, as under `with_indices`."""
    required = [
        each
        for each in inspect.signature(function).parameters.values()
        if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    if (update := function(row, *[index] * (len(required) == 2))) is None:
        return ""
    if not isinstance(update, Mapping):
        raise TypeError(f"it returned {update!r:.80}. Return a dict of columns, or None to drop the row")
    return json.dumps(row | dict(update), default=as_json) + "\n"


def main(file: Path, name: str, scratch: Path) -> None:
    shared, number = runpy.run_path(str(Path(__file__).parents[1] / "rewards" / "child.py")), 0
    threading.Thread(target=shared["exit_with_parent"], args=(os.getppid(),), daemon=True).start()
    try:
        shared["seed"](0)
        function = shared["find"](shared["load"](file), name, "rows")
        with (
            (scratch / "given").open() as given,
            (scratch / "mapped").open("w") as mapped,
            (scratch / "done").open("ab", 0) as done,
        ):
            for number, line in enumerate(given, 1):
                shared["seed"](number)
                mapped.write(apply(function, json.loads(line, object_hook=from_json), number - 1))
                done.write(b".")
    except BaseException as error:
        cause = shared["describe"](error, file.parent).replace(
            "the reward file goes in the reward's `include`", "its file goes in data.map_include"
        )
        (scratch / "error").write_text(json.dumps([number, cause]))
    os._exit(0)  # A thread that the user's code has left must not keep it.


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
