"""`baton plan`: how many replicas a given traffic needs, by running the scheduler on a model of an engine."""
