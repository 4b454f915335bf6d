"""The time and the right calls of a whole agent run, beside llama-server and xgrammar.

docs/benchmarks/speed.md has the findings, and `--parts` with no value prints every table. The run
needs the `llamacpp` extra, and takes over an hour for each repeat on two cores.

A task is 30 BFCL requests (Apache-2.0), one for each tool of a catalog that is drawn from the 60
shortest tools of the hallucination study. Each step must make one call, which is judged as in that
study. BFCL has no results, so a call gets a short JSON reply with random values. Under `subsets` a
step allows the right tool and three others, and under `fixed` all 30. `coding` is `subsets` after
the system prompt in `briefing.py`.

Our arms are a `Conversation` on `LlamaCpp`, or on `Local` in float32. llama-server is asked through
its chat endpoint, with the allowed tools as `tools` and `tool_choice: "required"`. A client that
lists every tool and sends it a grammar of its own is the `fixed` case. The xgrammar arm lists every
tool, so its cache holds.

Every arm starts from cold caches, after one uncounted step on another catalog. The machine's speed
drifts by a quarter within minutes, so the arms take turns step by step, and a ratio compares two
runs that went side by side. Each repeat has its own task. All arms have a thread for each core, and
no cache has fewer than 16 bits. llama-server was built for this CPU (AVX2) from the llama.cpp in
llama-cpp-python 0.3.38, so both run the same kernels. On it, transformers in float32 reads prompts
at least as fast as llama.cpp in Q8_0, whose gain is memory: 378 MB of weights against 1.4 GB.

To tune llama-server, four servers take turns on the first six steps of a separate task: the
defaults, `--cache-reuse 64`, and the settings of `LlamaCpp` with and without n-gram drafts. Those
are flash attention off, `--ubatch-size 128` and keys in bfloat16. The flags that promise the
fastest whole run are kept: for each workload, those with drafts. `--cache-reuse` saved no token.
Differences under a tenth are within the noise of so short a trial. Its steps also read less than
later ones do, so it underrates flash attention.

`decoding` starts a `Conversation` and the plain processor from the same cache at each step.
`restart` gives each process another request. Its first step runs from the loaded model to the
call, and includes making the mask. Its whole process adds the imports and loading the model.

`clients.py` and `prose.py` measure many clients at once, and each is a command of its own.
"""
