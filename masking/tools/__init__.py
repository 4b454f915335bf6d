"""What may be called: definitions, the catalog and schemas."""
