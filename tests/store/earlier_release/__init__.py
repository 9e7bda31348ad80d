"""The queries of commit ed78528, which knows only format 1. Only their imports are changed, so never edit them."""
