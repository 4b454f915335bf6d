"""Whole tasks: BFCL's multi-turn set through `masking serve`, with the mask and without.

docs/benchmarks/tasks.md has the findings.

BFCL's own handlers drive each task, and its own checker judges it. They run in a virtual
environment of their own, since BFCL pins its dependencies. It passes the model's calls to Python's
`eval`, so run only a model that you trust.
"""
