"""Running batches: each is leased by one Ingress replica, and every step of it can be repeated by another."""
