"""The `masking` command."""
