"""When to repeat a message that has had no answer."""

FIRST_GAP_S = 1.0


class Backoff:
    """The first try is due at once, and the gaps double up to `longest_s`."""

    def __init__(self, now: float, longest_s: float) -> None:
        self.since = self.due_at = now
        self.tries = 0
        self._gap_s = FIRST_GAP_S
        self._longest_s = longest_s

    def tried(self, now: float) -> None:
        self.tries += 1
        self.due_at = now + self._gap_s
        self._gap_s = min(2 * self._gap_s, self._longest_s)

    def stalled(self, now: float) -> None:
        """This agent was stopped, so the silence says nothing."""
        self.since = now
