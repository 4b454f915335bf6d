"""How a model writes: its tokens, its layout and its prompts."""
