"""Jinja templates for prompts, prefills and observations."""
