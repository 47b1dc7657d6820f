import random

HIGHEST = 15


class Guess:
    def reset(self, **row: object) -> str:
        self.secret, self.is_found = random.randint(1, HIGHEST), False
        return f"Guess my number, from 1 to {HIGHEST}."

    def respond(self, message: str) -> str | None:
        """None ends the episode."""
        if not message.strip().isdecimal():
            return "what?"
        self.is_found = int(message) == self.secret
        if self.is_found:
            return None
        return "higher" if self.secret > int(message) else "lower"

    def get_reward(self) -> float:
        return float(self.is_found)
