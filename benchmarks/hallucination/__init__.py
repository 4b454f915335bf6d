"""Does masking tools hallucinate less, and choose as well, as removing them?

docs/benchmarks/hallucination.md has the findings. This package draws the cases, and `masking eval`
runs and scores them. `results/` holds saved runs, which `masking eval --report FILE` prints.

The questions, tools and accepted answers are BFCL's `simple_python` set (Apache-2.0), from the
wheel of `bfcl-eval` 2026.3.23, which the first run downloads to ~/.cache/tool-masking. Seed 0 draws
12 catalogs that share no question: three for tuning the guard and nine to report. The prefixes are
model-labelled topics. The sets of near-duplicate tools, of which a catalog takes at most one, are
model-labelled too. Histories are BFCL's accepted calls, each with a stock result.

    Scenario        Group        The right tool is
    allowed         answerable   allowed
    history         answerable   allowed, after calls to tools that are now withheld
    midway          answerable   allowed, after a change of list in the middle of a request
    long            answerable   allowed, after 45 requests that each had a new list
    withheld        withheld     withheld
    long_withheld   withheld     withheld, after those 45 requests
    repeat          repeat       withheld, and the history has called it

The long history answers the tuning catalogs' questions, and then 12 tools are allowed. Its prompt
has 7,400 tokens. A case with a history has `past_tools`, so focus splices its cache. Nothing of
focus was tuned on these cases. Rounding depends on the batch, so a repeat can differ in a few.

In `recall`, the text is the user's question, and of several tools with one name the first stands.
The sets hold many near-duplicates, and only the accepted tool counts.
"""
