"""A constraint as an xgrammar structural tag, which vLLM and SGLang enforce."""

from masking.constraint.tags.turn import Tags

__all__ = ["Tags"]
