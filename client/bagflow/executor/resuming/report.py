"""Tells the user how many calls were reused, and why others ran again."""

import logging

from bagflow_common.text import counted

_MAX_REASONS = 5

_log = logging.getLogger("bagflow")


class ResumeReport:
    """Logs each of the first few reasons when it is first met, so a long run says at once why it starts over."""

    def __init__(self, name: str) -> None:
        self.reused = 0
        self.submitted = 0
        self._name = name
        self._told: set[str] = set()
        self._counts = {"again": 0, "unsaved": 0}

    def runs_again(self, label: str, reason: str) -> None:
        self._tell("again", f"calls of {label} run again, since {reason}")

    def is_not_saved(self, label: str, reason: str) -> None:
        self._tell("unsaved", f"calls{label and f' of {label}'} are not saved, since {reason}")

    def summarize(self) -> None:
        found = (
            f"reused {counted(self.reused, 'earlier result')}" if self.reused else "found no earlier result to reuse"
        )
        self.warn(f"{found}, and sent {self.submitted - self.reused:,} to run")

    def warn(self, text: str) -> None:
        # Python shows nothing below a warning unless the script has set up logging.
        _log.warning("bagflow: %s: %s", self._name, text)

    def _tell(self, kind: str, text: str) -> None:
        if self._counts[kind] <= _MAX_REASONS and text not in self._told:
            self._told.add(text)
            self._counts[kind] += 1
            self.warn(text if self._counts[kind] <= _MAX_REASONS else "further reasons are not shown")
