import numpy as np

from engine.tokens.packing import Packing


def test_a_common_beginning_is_laid_once_and_a_prompts_last_token_for_each_reply():
    packing = Packing.of([[1, 2, 5, 9], [1, 2, 3, 9]], [[20, 21], [22], [23, 24, 25], [26, 27]])
    assert packing.tokens == [1, 2, 3, 9, 23, 24, 9, 26, 5, 9, 20, 9]
    assert packing.predicting == [range(9, 11), range(11, 12), range(3, 6), range(6, 8)]
    assert packing.seen_before(11) == [range(2), range(8, 9)]


def test_each_token_sees_its_own_sequence_and_nothing_else():
    random = np.random.default_rng(0)
    for _ in range(100):
        # Few kinds of token, so that prompts often repeat or begin one another.
        prompts, targets = ([random.integers(2, size=random.integers(1, 6)).tolist() for _ in range(n)] for n in (4, 8))
        packing = Packing.of(prompts, targets)
        for row, places in enumerate(packing.predicting):
            assert len(places) == len(targets[row])
            for written, place in enumerate(places):
                seen = [*(earlier for run in packing.seen_before(place) for earlier in run), place]
                assert [packing.tokens[each] for each in seen] == prompts[row // 2] + targets[row][:written]
                assert [packing.positions[each] for each in seen] == list(range(len(seen)))
