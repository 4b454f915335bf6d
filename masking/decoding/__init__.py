"""Everything that computes with torch: the logits processor, the fast loop, the KV cache."""
