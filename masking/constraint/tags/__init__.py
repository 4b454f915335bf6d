"""A constraint as an xgrammar structural tag, which vLLM and SGLang enforce."""
