"""API keys, their limits, and the encryption of reasoning that clients carry between turns."""
