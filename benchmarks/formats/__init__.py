"""Which chat templates the mask supports."""
