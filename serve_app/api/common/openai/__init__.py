"""What Chat Completions, Completions and Responses share, and Messages does not."""
