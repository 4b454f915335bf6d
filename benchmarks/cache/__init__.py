"""What masking saves in a long run, against removing tools and against a timestamp.

docs/benchmarks/speed.md has the findings.

There are 12 tools in four groups, and each step makes one call. `tokens` allows two groups at a
time, and `restless` six tools that never recur as a list. Results are 50 to 150 random words. A
script steers the logits, so every arm writes the same tokens through a real forward pass and cache.
Counts don't depend on the weights, so a tiny model stands in. Nothing here measures task success.

`mask` and `focus` are a `Conversation`. `remove` lists only the subset and renders the prompt anew.
`timestamp` masks under a system prompt that starts with the time. Every arm reuses all of its cache
that still matches. The figures for a server that keeps every prefix are worked out from the same
prompts. Costs are at $0.30 per million cached tokens and $3.00 per million others.

`latency` is the time to a step's first logits on the real model, over six steps, since a CPU is too
slow for the later prompts of `remove` and `timestamp`. `overhead` is the CPU time of `step` and
`observe` outside the forward passes, over 500 steps. Run both with OMP_NUM_THREADS=1.
"""
