"""A long agent loop on one KV cache."""
