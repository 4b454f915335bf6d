"""From messages, results and tools to the ids of a prompt."""
