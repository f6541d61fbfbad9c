"""What is done with values."""
