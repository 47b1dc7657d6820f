"""Decides which rows are held out. It goes by their prompts, so that no held-out prompt is ever trained on."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.progress import watched
from engine.core.randomness import stream
from engine.data.examples import Examples
from engine.data.previews import preview
from engine.data.prompt_keys import LoggedKeys, row_key
from engine.settings.environment import MADE_UP_TASKS
from engine.settings.partition import Partition

# Two shares of 400 prompts that differ by 0.1 are told apart four times in five, even if they are not paired.
_ENOUGH_PROMPTS = 400
# With fewer prompts than this, even a fifth of them would tell little, and training needs them more.
_FEW_PROMPTS = 500


@dataclass(frozen=True)
class Selection:
    examples: Examples
    indices: list[int]

    @property
    def digest(self) -> str:
        """Equal for the same prompts, in any order."""
        keys = sorted(self.examples.prompt_keys[index] for index in self.indices)
        return hashlib.blake2b("".join(keys).encode(), digest_size=8).hexdigest()


def default_holdout(prompts: int) -> int:
    return prompts // 10 if prompts < _FEW_PROMPTS else min(prompts // 5, _ENOUGH_PROMPTS)


class Divider:
    """Divides the rows of a run's `sources`, in keeping with what was decided and trained on `earlier`."""

    def __init__(self, sources: list[Examples], earlier: Partition, control: Control) -> None:
        self._earlier, self._control = earlier, control
        self._trained, self._pinned = set(earlier.trained), set(earlier.held_out)
        self._held_out, self._found_trained = set[str](), set[str]()
        first = sources[0].prompt_keys[0]
        # Rows that all have one prompt differ in what else they hold, such as an environment's hidden task.
        self._by_row = sources[0].size > 1 and all(key == first for each in sources for key in each.prompt_keys)
        digests = {digest for each in sources for digest in each.fingerprints.values()}
        known = earlier.by_position
        self._by_position = known is not None and (not known or digests <= set(known))
        self._by_position |= sources[0].label == MADE_UP_TASKS  # Its rows are blank.
        self._keys = cache(self._keys_of)

    @property
    def partition(self) -> Partition:
        """From this, the same data is divided in the same way again."""
        return Partition(
            held_out=sorted(self._held_out),
            trained=sorted(self._found_trained),
            is_settled=True,
            by_position=self._earlier.by_position if self._by_position else None,
            ignores_validation_file=self._earlier.ignores_validation_file,
        )

    def hold_out(self, examples: Examples, count: int | None) -> tuple[Selection, Selection]:
        """The rows to train on, and about `count` others. The run's seed plays no part, so that runs compare."""
        rows, keys = examples.usable, self._keys(examples)
        if count is not None and count >= len(rows):
            raise InputError(f"data.holdout: keeping {count} of {len(rows)} rows leaves none to train on. Lower it.")
        if self._by_position:
            order = stream("holdout").permutation(rows).tolist()
            held = set(order[: min(len(rows) // 10, 64) if count is None else count])
        else:
            chosen = self._choose(examples, count)
            held = {index for index in self._watched(rows) if keys[index] in chosen}
        self._held_out |= {keys[index] for index in held}
        return Selection(examples, [index for index in rows if index not in held]), Selection(examples, sorted(held))

    def separate(self, train: Selection, held_out: Selection) -> tuple[Selection, Selection]:
        """A prompt that is on both sides leaves training, unless it has been trained on already."""
        of_train, of_held_out = self._keys(train.examples), self._keys(held_out.examples)
        spent = {of_train[index] for index in train.indices} if self._by_position else set()
        fresh = [
            index
            for index in held_out.indices
            if of_held_out[index] not in spent and not self._was_trained(held_out.examples, index)
        ]
        tested = {of_held_out[index] for index in fresh}
        kept = [index for index in self._watched(train.indices) if of_train[index] not in tested]
        if not kept:
            raise InputError(
                f"Every prompt of {train.examples.label} is also among the held-out rows of "
                f"{held_out.examples.label}, so none is left to train on. Evaluate on other rows, or use data.holdout."
            )
        if dropped := len(train.indices) - len(kept):
            self._control.emit(Notice(f"Rows left out of training, since their prompts are held out: {dropped}."))
        if dropped := len(held_out.indices) - len(fresh):
            self._control.emit(Notice(f"Rows left out of evaluation, since their prompts are trained on: {dropped}."))
        return Selection(train.examples, kept), Selection(held_out.examples, fresh)

    def _choose(self, examples: Examples, count: int | None) -> set[str]:
        """Keys are digests, so their order is a shuffle that the order of the rows cannot change."""
        keys = self._keys(examples)
        row_of, copies = dict[str, int](), Counter[str]()
        for index in self._watched(examples.usable):
            row_of[keys[index]] = index
            copies[keys[index]] += 1
        chosen = self._pinned & copies.keys()
        # Evaluations compare only on the same prompts, so those stay unless the data now allows twice as many.
        if self._earlier.is_settled or (count is None and 2 * len(chosen) > default_holdout(len(copies))):
            return chosen
        wanted, sizes = (default_holdout(len(copies)), dict.fromkeys(copies, 1)) if count is None else (count, copies)
        room = wanted - sum(sizes[key] for key in chosen)
        self._control.poll()
        heapq.heapify(waiting := list(copies.keys() - chosen))
        while room > 0 and waiting and len(chosen) < len(copies) - 1:
            self._control.poll()
            key = heapq.heappop(waiting)
            if (sizes[key] <= room or not chosen) and not self._was_trained(examples, row_of[key], note=False):
                chosen.add(key)
                room -= sizes[key]
        return chosen

    def _keys_of(self, examples: Examples) -> list[str]:
        if not self._by_row:
            return examples.prompt_keys
        return [row_key(examples[index]) for index in self._watched(range(examples.size))]

    def _watched(self, indices: Sequence[int]) -> Iterator[int]:
        return watched(indices, self._control, "dividing the rows", len(indices))

    def _was_trained(self, examples: Examples, index: int, note: bool = True) -> bool:
        if not self._trained:
            return False
        self._control.poll()
        example = examples[index]
        with examples.naming_row(index):
            previews = [preview(image)[0] for image in examples.load_images(example)]
        logged = LoggedKeys.of(example.prompt, previews, example.columns)
        found = self._trained & ({logged.row} if self._by_row else set(logged))
        if note:
            self._found_trained |= found
        return bool(found)
