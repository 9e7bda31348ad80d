"""The models that are served, and their state according to Serve's controller."""
