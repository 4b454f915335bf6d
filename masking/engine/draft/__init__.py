"""Speculative decoding without a draft model: drafts come from the schema and the prompt."""
