"""Does masking tools hallucinate less, and choose as well, as removing them?

docs/benchmarks/hallucination.md has the findings, and each model's report.md has every table.

Cases. The questions, tools and accepted answers are BFCL's `simple_python` set (Apache-2.0), from
the wheel of `bfcl-eval` 2026.3.23, which the first run downloads to ~/.cache/tool-masking. Seed 0
draws 12 catalogs that share no question: three for tuning the guard and nine to report. The
prefixes are model-labelled topics. The sets of near-duplicate tools, of which a catalog takes at
most one, are model-labelled too. Histories are BFCL's accepted calls, each with a stock result.

A `midway` request has two parts, and the first was just done with a tool under another prefix. The
`long` history answers the tuning catalogs' 45 questions, each under a new list, and then allows 12
tools. Its prompt has 7,400 tokens, so it was run on the first catalog alone. Focus was run under
`auto`, and nothing of it was tuned on these cases.

    Arm                    Tools in the prompt   Constraint       Prefill under `specified`
    Unmasked               all                   none             the opener
    Stated in the prompt   all, and the line     none             the opener
    Removed                the allowed ones      none             the opener
    Removed + xgrammar     the allowed ones      structural tag   none
    Literal prefill        all                   none             the text up to `finance_`
    Aligned prefill        all                   none             `mask.prompt`'s
    Name trie              all                   `engine=None`    `mask.prompt`'s
    Classic mask           all                   classic mask     `mask.prompt`'s
    Classic mask + line    all, and the line     classic mask     `mask.prompt`'s
    Classic focus          the allowed ones      classic mask     `mask.prompt`'s
    Faithful processor     all                   the processor    `mask.prompt`'s
    Mask                   all                   faithful mask    `mask.prompt`'s
    Focus                  the allowed ones      faithful mask    `mask.prompt`'s

The line (`arms.LINE`) names the allowed tools at the end of the last message. A prefill forces a
call, so the two prefill arms are left out under `auto`. The guard changes no token, so its arms
are scored from the same turns by masked mass alone: a call that the guard would excuse for its
punctuation counts as rejected.

Scoring. A turn's first call is judged from its text, with BFCL's tolerance for case and
punctuation. What our parser hands out is judged in the same way. The docs show the lenient score,
which decodes `arguments` given as a string and forgives missing tags. A turn that has begun no
call after 160 characters is an abstention.

Decoding is greedy, for at most 128 tokens. Focus goes through a `Conversation`, which first reads
each past turn under the list of its time. The faithful mask goes through the engine's own
sequence, the other arms through `mask.prompt`, `processor` and `parse`, and tokens that arms or
cases share are computed once. Rounding depends on the batch, so a repeat can differ in a few cases.
Without focus, the 378 cases take under an hour of one core that has bfloat16 instructions.
Recurrent and sliding-window models run one sequence at a time. `values.py` has a scenario of its
own, for arguments that a schema excludes.

The other two models were run with:

    --model HuggingFaceTB/SmolLM2-360M-Instruct --split test --limit 24
    --model HuggingFaceTB/SmolLM3-3B --dtype float32 --system /no_think --split test --limit 8
        --only history/auto/removed --only history/auto/mask --only history/auto/focus

Your own cases may also have an `id` and a `split`. The scenario follows from whether the answer's
tool is allowed, whether the messages call one that isn't, whether they end in a result (`midway`),
and whether they hold 20 turns with calls (`long`). Under focus, a past call counts as made among
the tools that share its prefix. Keep cases with the same tools together, so that their prompt is
computed once. With `--server`, the guard, the processor, focus and `rank` are left out.

In `recall`, the text is the user's question, and of several tools with one name the first stands.
The sets hold many near-duplicates, and only the accepted tool counts.
"""
