"""Client and sample values for federated learning."""
