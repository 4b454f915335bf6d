"""What a mask costs, beside xgrammar, llguidance and outlines.

docs/benchmarks/speed.md has the findings. The run prints every table, for 10 to 10,000 tools.

The workload is granite's vocabulary, random float32 scores, and the 1,195 BFCL tools (Apache-2.0)
whose schemas all four engines read alike. Beyond that number they repeat under a prefix. Calls take
their values from the accepted answers, with keys in the schema's order, and every step checks that
the call's next token passes.

Each engine and size gets its own process, and all times are the CPU time of all its threads.
Setting up the vocabulary is left out for all. A measurement times out after a minute, and so do
larger catalogs if it was the first mask.

- The first mask runs from a list of definitions to the mask at a name's first token, as the median
  of up to three fresh processes. `breakdown` says where our share of it goes.
- A switch is the same from a random half of the tools, as the median of up to 25.
- A step is a whole call of the processor. Rows are 64 tokens of calls to the first 32 tools. 128
  rows warm the caches, and 128 new ones are measured. First calls are the warm-up's first rows.
- Memory is the growth of the peak resident size over loading the catalog, compiling ahead and
  the warm-up.

The machine's speed drifts, so the docs' warm steps come from `lockstep`, where the engines take
turns on the same rows in one process. So do its first calls, from `first_calls`. There each catalog
is new, and up to 32 of its tools, drawn at random, are called about once. In half of the runs, the
time passes first that a model takes to read the catalog at 5,000 tokens a second. Each engine may
rehearse calls in that time, and what it works before the first step is reported too.

Peers get a bare processor that follows no beams. xgrammar compiles `triggered_tags` with its cache
on, which lets text pass between calls but steps faster than the strict form. llguidance shares
rules between equal schemas, reuses warm matchers and has its limits lifted. outlines indexes one
regular expression. Peers edit the scores in place, by the quickest of four `appliers` in the plot's
warm steps. Ours is `mask.processor` as it ships, which returns a new tensor, since an edit in place
would change `output_logits`.
"""
