"""Building the Serve applications from the settings."""
