"""Tools: reading their definitions, the catalog, search, and running Python functions."""
