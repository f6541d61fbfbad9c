"""The tables and plots that a run writes."""
