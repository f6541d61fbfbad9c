"""Data sources, tables, partitions, scenarios and `Clients`."""
