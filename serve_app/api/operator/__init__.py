"""The routes through which a key reads its usage and its recordings, and an admin key those of all."""
