"""Forward passes and decoding time of `mask.generate`, against the plain processor.

docs/benchmarks/speed.md has the findings.

Six requests each come from BFCL's `multiple`, `parallel` and `live_simple` (Apache-2.0). They are
drawn by seed from the second half of each file, and the drafts were tuned on the first half. Every
arm starts from the same cached prompt and compiles its own grammars. The arms' order rotates from
request to request.
"""
