"""The local update, the FedAvg round and the host loop."""
