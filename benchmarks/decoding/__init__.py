"""Forward passes and decoding time of `mask.generate`, against the plain processor."""
