"""The Generate stage, which runs a prompt's token ids through an engine and streams the generated ids back."""
