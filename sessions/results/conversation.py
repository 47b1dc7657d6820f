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
        if self.plays:  # Each attempt draws anew, and with no text it is another held-out task.
            return Question(text.strip(), image, len(self.exchanges), [], answer)
        history: list[Message] = []
        for question, replies in self.exchanges:
            history += [
                {"role": "user", "content": question.text},
                {"role": "assistant", "content": replies[0].completion},
            ]
        return Question(text, image or (self.exchanges[-1][0].image if self.exchanges else ""), 0, history, answer)

    def again(self) -> Question | None:
        last = self.exchanges[-1][0] if self.exchanges else None
        return last and replace(last, attempt=last.attempt + 1)

    def record(self, question: Question, replies: list[Rollout]) -> None:
        """In a chat, another attempt takes the place of the one before it."""
        kept = len(self.exchanges) if self.plays else len(question.history) // 2
        self.exchanges[kept:] = [(question, replies)]
