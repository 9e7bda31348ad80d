"""What every replica needs from its process and from Ray."""
