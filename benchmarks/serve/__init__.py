"""What `masking serve` costs: time against a `Conversation`, cached tokens, and memory.

docs/benchmarks/speed.md has the findings.

`warm` takes each step as a request and by `Conversation.step`, in turns, and its CPU time includes
the HTTP client. `framework` runs the OpenAI Agents SDK 0.30.0 to a prompt of about 1,000 tokens.
`memory` runs a tiny model with a prefix cache of 8 MiB.
"""
