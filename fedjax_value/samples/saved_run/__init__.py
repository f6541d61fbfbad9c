"""Sample values from the checkpoints of a run that somebody else trained."""
