"""What a session remembers of how its rows are divided. A session fills it in, and no user writes it."""

from pydantic import BaseModel


class Partition(BaseModel, frozen=True):
    """Its keys are those of `engine.data.prompt_keys`."""

    # The prompts that were set aside from the training data. They stay held out, whatever rows are added.
    held_out: list[str] = []
    # Logged keys of what the model has been trained on, and so cannot be held out.
    trained: list[str] = []
    # Whether `held_out` is all of them, or more may be chosen.
    is_settled: bool = False
    # A stored session that divided its rows by their numbers trains on the same ones while its data has these
    # digests. It is empty if the session recorded none.
    by_position: list[str] | None = None
    # A stored session that set rows aside although its folder has a `valid` file goes on doing so.
    ignores_validation_file: bool = False
    # Nothing will be trained, so every held-out row counts.
    is_test: bool = False
