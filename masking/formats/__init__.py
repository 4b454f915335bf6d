"""How a model writes a turn, as read from its chat template."""
