"""What a mask costs, beside xgrammar, llguidance and outlines."""
