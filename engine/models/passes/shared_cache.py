"""An attention cache that keeps one copy of a prompt's keys and values, however many rows go on from it.

Axis letters: P prompts, G rows of one prompt, B rows, H heads, K key heads, T queries, L and S keys, D a head's size.
"""

from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx

from engine.host.patching import Function
from engine.models.passes.attention import UNSEEN, CustomMask


@dataclass(frozen=True, eq=False)
class _Prompts:
    """Padded on the left. Keys are float32, since a score in half precision is too coarse or overflows."""

    keys_PKLD: mx.array
    values_PKLD: mx.array
    lengths_P: mx.array

    def only(self, numbers: list[int]) -> "_Prompts":
        if numbers == list(range(len(self.lengths_P))):
            return self
        return _Prompts(*(each[mx.array(numbers)] for each in (self.keys_PKLD, self.values_PKLD, self.lengths_P)))

    @classmethod
    def joined(cls, parts: list["_Prompts"]) -> "_Prompts":
        width = max(part.keys_PKLD.shape[2] for part in parts)

        def together(arrays: list[mx.array]) -> mx.array:
            return mx.concatenate(
                [mx.pad(each, [(0, 0), (0, 0), (width - each.shape[2], 0), (0, 0)]) for each in arrays]
            )

        if len(parts) == 1:
            return parts[0]
        keys, values = together([part.keys_PKLD for part in parts]), together([part.values_PKLD for part in parts])
        return cls(keys, values, mx.concatenate([part.lengths_P for part in parts]))


@dataclass(frozen=True)
class _Divided:
    """Keys or values."""

    of_prompts: mx.array
    own: mx.array


@dataclass(frozen=True)
class _Layout(CustomMask):
    """Where every prompt has equally many rows, in order, it needs no indices."""

    prompt_bias_P1L: mx.array
    own_bias_BTS: mx.array
    rows_PG: mx.array | None
    places_B: mx.array | None

    def attend(self, usual: Function, queries: mx.array, keys: _Divided, values: _Divided, **named: Any) -> mx.array:
        """The key heads come first, so that a prompt's rows lie together and need no copy to share a product."""
        if named.get("sinks") is not None:
            raise ValueError("its attention has sinks")
        (rows, heads, length, size), key_heads = queries.shape, keys.own.shape[1]

        def scores(bias: mx.array, queries: mx.array, keys: mx.array) -> mx.array:
            return mx.addmm(bias, queries, keys.transpose(1, 0, 3, 2), alpha=named["scale"])

        # The heads that share a key head count as more queries of it.
        queries_KBMD = queries.astype(mx.float32).reshape(rows, key_heads, -1, size).swapaxes(0, 1)
        own_bias_BMS = self.own_bias_BTS if length == 1 else mx.tile(self.own_bias_BTS, (heads // key_heads, 1))
        own = self.by_prompt(scores(own_bias_BMS, queries_KBMD, keys.own))
        of_prompts = scores(self.prompt_bias_P1L, self.by_prompt(queries_KBMD), keys.of_prompts)
        weights = mx.softmax(mx.concatenate([of_prompts, own], axis=-1), axis=-1)
        on_prompts, on_own = mx.split(weights.astype(queries.dtype), [of_prompts.shape[-1]], axis=-1)
        of_a_row = queries_KBMD.shape[2]
        from_prompts = self.by_row(on_prompts @ values.of_prompts.swapaxes(0, 1), of_a_row)
        mixed_KBMD = mx.addmm(from_prompts, self.by_row(on_own, of_a_row), values.own.swapaxes(0, 1))
        return mixed_KBMD.swapaxes(0, 1).reshape(rows, heads, length, -1)

    def by_prompt(self, array_KBMX: mx.array) -> mx.array:
        """(K, P, G·M, X), so that one product serves all of a prompt's rows."""
        array = array_KBMX if self.rows_PG is None else array_KBMX[:, self.rows_PG]
        return array.reshape(len(array), len(self.prompt_bias_P1L), -1, array.shape[-1])

    def by_row(self, array: mx.array, of_a_row: int) -> mx.array:
        array_KBMX = array.reshape(len(array), -1, of_a_row, array.shape[-1])
        return array_KBMX if self.places_B is None else array_KBMX[:, self.places_B]


class SharedCache:
    """`own` is the library's batch cache, of what each row has added. `of_row` is the number of each row's prompt."""

    def __init__(self, prompts: _Prompts, own: Any, of_row: list[int]) -> None:
        self.prompts, self.own, self.of_row = prompts, own, of_row
        own.offset = own.offset + prompts.lengths_P[mx.array(of_row)]

    @classmethod
    def after(cls, layer: Any, copies: int) -> Self | None:
        """For `copies` rows after each of a batch cache's. None if that is of another kind, such as a sliding one."""
        if type(layer).__name__ != "BatchKVCache" or layer.keys is None:
            return None
        keys, values = (each[:, :, : layer.size()] for each in (layer.keys, layer.values))
        of_row = [number for number in range(len(keys)) for _ in range(copies)]
        return cls(_Prompts(keys.astype(mx.float32), values, layer.offset), type(layer)([0] * len(of_row)), of_row)

    @property
    def offset(self) -> Any:
        return self.own.offset

    @property
    def state(self) -> Any:
        return self.own.state

    @property
    def step(self) -> Any:
        return self.own.step

    @step.setter
    def step(self, tokens: int) -> None:
        self.own.step = tokens

    def prepare(self, **padding: Any) -> None:
        self.own.prepare(**padding)

    def finalize(self) -> None:
        self.own.finalize()

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[_Divided, _Divided]:
        keys, values = self.own.update_and_fetch(keys.astype(mx.float32), values)
        return _Divided(self.prompts.keys_PKLD, keys), _Divided(self.prompts.values_PKLD, values)

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> _Layout:
        if window_size:
            raise ValueError("it slides a window over a cache that keeps everything")
        lengths_P, width = self.prompts.lengths_P, self.prompts.keys_PKLD.shape[2]
        prompt_bias = mx.where(mx.arange(width) >= width - lengths_P[:, None], 0.0, UNSEEN)[:, None]
        own_bias = mx.where(self.own.make_mask(length, return_array=True), 0.0, UNSEEN)[:, 0]
        rows: list[list[int]] = [[] for _ in range(len(lengths_P))]
        for row, number in enumerate(self.of_row):
            rows[number].append(row)
        most = max(map(len, rows))
        slots = [row for own in rows for row in own + own[:1] * (most - len(own))]
        if slots == list(range(len(self.of_row))):
            return _Layout(prompt_bias, own_bias, None, None)
        places = {row: place for place, row in enumerate(slots)}
        return _Layout(
            prompt_bias, own_bias, mx.array(slots).reshape(-1, most), mx.array([*map(places.get, sorted(places))])
        )

    def filter(self, rows: Any) -> None:
        kept = [self.of_row[row] for row in rows.tolist()]
        left = list(dict.fromkeys(kept))
        self.own.filter(rows)
        self.prompts, self.of_row = self.prompts.only(left), list(map(left.index, kept))

    def extract(self, row: int) -> "_ExtractedRow":
        return _ExtractedRow(self.prompts, self.of_row[row], self.own.extract(row))


@dataclass(frozen=True)
class _ExtractedRow:
    prompts: _Prompts
    number: int
    own: Any

    @staticmethod
    def merge(rows: list["_ExtractedRow"]) -> SharedCache:
        used: dict[_Prompts, list[int]] = {}
        for prompts, number in dict.fromkeys((row.prompts, row.number) for row in rows):
            used.setdefault(prompts, []).append(number)
        order = [(prompts, number) for prompts, numbers in used.items() for number in numbers]
        joined = _Prompts.joined([prompts.only(numbers) for prompts, numbers in used.items()])
        own = rows[0].own.merge([row.own for row in rows])
        if own.values is not None:  # The library gives them the type of the keys.
            own.values = own.values.astype(joined.values_PKLD.dtype)
        return SharedCache(joined, own, [order.index((row.prompts, row.number)) for row in rows])
