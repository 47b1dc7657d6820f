from engine.core.control import Control
from engine.data.dataset import load_dataset
from engine.settings import DataSettings
from engine.tasks import addition


def test_the_addition_task():
    splits = addition.splits()
    assert load_dataset(DataSettings(source="addition"), Control()).bucket_order == ["1+1", "2+1", "1+2", "2+2", "3+1"]
    assert [row["bucket"] for row in splits["test"]] == [name for name in addition.BUCKETS for _ in range(60)]
    assert not {row["prompt"] for row in splits["test"]} & {row["prompt"] for row in splits["train"]}
    for row in splits["test"]:
        a, b = row["prompt"].removesuffix("=").split("+")
        assert (row["answer"], row["bucket"]) == (str(int(a) + int(b)), f"{len(a)}+{len(b)}")
