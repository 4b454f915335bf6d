"""What the guard catches and loses when `narrow` restricts a call's arguments.

docs/benchmarks/hallucination.md has the findings.

Requests are drawn by seed from BFCL's `simple_python` (Apache-2.0), each with its one tool, and its
accepted answers say which calls are right. The guard's limit wasn't tuned on them. Each kind of
argument is narrowed once so that no right call is left, and once so that one is:

    A string   two other requests' values, without and with the right one
    A number   at most half its value or at least twice, and from half to twice
    A key      forbidden: one that the request needs, and one that it can do without
"""
