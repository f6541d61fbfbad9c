"""What each client's rows of a table were worth: the learners, the folds and the study."""
