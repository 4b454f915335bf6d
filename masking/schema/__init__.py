"""JSON Schema, from the document as given to one normal form, which all grammars are made from.

document ──▶ Schema ──expansion──▶ branches ──normal──▶ shapes ──▶ an engine, or export
(any draft)    └──▶ validation                (merged, closed, pruned)

Patterns and formats become `regular` languages on the way.
"""
