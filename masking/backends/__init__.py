"""Where tokens come from: a local model or a server."""
