"""The same choices on an inference server."""
