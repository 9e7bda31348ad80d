"""The operator's own steps: authenticating a request, and looking at it before and after the model."""
