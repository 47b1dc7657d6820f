import hashlib

from engine.tasks import formulas


def test_the_formulas_are_distinct_balanced_and_never_change():
    splits = formulas.splits()
    texts = [row["text"] for rows in splits.values() for row in rows]
    assert len(set(texts)) == len(texts) == 660
    assert [row["bucket"] for row in splits["test"]] == ["flat", "scripts", "nested"] * 20
    assert hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16] == "e71fe0e68a079e18"
    for row in splits["test"]:
        assert row["image"].load().convert("L").getextrema() == (0, 255)
