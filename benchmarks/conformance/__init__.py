"""How exactly each engine masks the JSON Schema Test Suite."""
