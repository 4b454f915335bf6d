"""A tokenizer as bytes, and encoding in which text can't become markup."""
