"""What masking saves in a long run, against removing tools and against a timestamp."""
