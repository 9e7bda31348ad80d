"""Generate: token ids in, token ids out."""
