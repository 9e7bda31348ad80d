"""The stages behind Ingress. They know no HTTP and no wire type."""
