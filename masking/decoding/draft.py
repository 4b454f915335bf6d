"""Guesses at tokens that are likely but not forced."""

from typing import Any


class Drafter:
    def __init__(self, prompt: Any, constraint: Any) -> None:
        pass

    def start(self, ids: Any) -> Any:
        return None
