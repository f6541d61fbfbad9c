"""Games over clients, and the estimators of their values."""
