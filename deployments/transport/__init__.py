"""How one stage calls the next."""
