"""Applications that are built on Baton's public names. `docs/python.md` and `docs/hooks.md` explain them."""
