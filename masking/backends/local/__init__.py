"""What all backends that run in this process share: sessions, and the caches that they keep."""
