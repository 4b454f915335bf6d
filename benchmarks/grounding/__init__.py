"""Values that nobody gave: how often a model invents one, and how well `ungrounded` finds them.

docs/benchmarks/grounding.md has the findings.
"""
