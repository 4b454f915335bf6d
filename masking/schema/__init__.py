"""JSON Schema: reading a document, and reducing it to the normal form that grammars are made from.

document ──▶ Schema ──expansion──▶ branches ──normal──▶ shapes ──▶ an engine, or export
(any draft)    └──▶ validation                (merged, closed, pruned)

Patterns and formats become `regular` languages on the way.
"""
