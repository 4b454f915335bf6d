"""What a model meant by text that no mask has shaped. A repair has exactly one valid reading."""
