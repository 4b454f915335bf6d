"""The time and the right calls of a whole agent run, beside llama-server and xgrammar."""
