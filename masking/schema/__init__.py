"""JSON Schema, from the document as given to the shapes that an engine translates.

document ──▶ Schema ──▶ sketches ──▶ Node and shapes ──▶ a grammar, or a plain schema
 (any draft)   │ (one dialect)                  │ (merged, closed, pruned)
               └────────▶ validation ◀──────────┘
"""
