"""A transformers model: its cache, its options, and `model.generate` with the processor."""
