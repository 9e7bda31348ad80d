"""Constrained decoding: a prompt's shape becomes one xgrammar structural tag, which any real engine can enforce."""
