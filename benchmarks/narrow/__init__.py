"""What the guard catches and loses when `narrow` restricts a call's arguments."""
