"""A chat with a run's model. Its history holds the replies of the model as it is now."""

from dataclasses import dataclass, field, replace

from engine.core.records import Message, Question, Rollout


@dataclass
class Conversation:
    """Each exchange has the reply of the model as it is, and that of the model as it began.

    Where the model `plays` episodes, each exchange is a whole one, and knows nothing of those before it.
    """

    exchanges: list[tuple[Question, list[Rollout]]] = field(default_factory=list)
    plays: bool = False

    def next(self, text: str, answer: str = "", image: str = "") -> Question:
        """An image stays in the conversation until another takes its place."""
        if self.plays:  # With no text it is a held-out task, and each attempt has another.
            return Question(text, image, 0 if text or image else self._held_out_played, [], answer)
        history: list[Message] = []
        for question, replies in self.exchanges:
            history += [
                {"role": "user", "content": question.text},
                {"role": "assistant", "content": replies[0].completion},
            ]
        return Question(text, image or (self.exchanges[-1][0].image if self.exchanges else ""), 0, history, answer)

    @property
    def _held_out_played(self) -> int:
        return max((each.attempt + 1 for each, _ in self.exchanges if not (each.text or each.image)), default=0)

    def again(self) -> Question | None:
        last = self.exchanges[-1][0] if self.exchanges else None
        return last and replace(last, attempt=last.attempt + 1)

    def record(self, question: Question, replies: list[Rollout]) -> None:
        """Another attempt takes the place of the one before it."""
        kept = len(question.history) // 2
        if self.plays:
            kept = len(self.exchanges) - bool(question.attempt and (question.text or question.image))
        self.exchanges[kept:] = [(question, replies)]
