"""What `masking serve` costs: time against a `Conversation`, cached tokens, and memory."""
