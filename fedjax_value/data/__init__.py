"""Data sources, partitions, corruptions and `Clients`."""
