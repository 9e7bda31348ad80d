"""The types that the stages exchange. What is stored has types of its own, so these can change without a migration."""
