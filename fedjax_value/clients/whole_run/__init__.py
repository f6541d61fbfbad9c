"""Games over a whole training run, and not over one round."""

from fedjax_value.clients.exact import SummedUpdates
from fedjax_value.clients.whole_run.federated import (
    MOST_RETRAINED,
    check_retraining,
    retraining_shapley,
)
from fedjax_value.clients.whole_run.study import TrainingError, WholeRunStudy, whole_run_shapley

__all__ = [
    "MOST_RETRAINED",
    "SummedUpdates",
    "TrainingError",
    "WholeRunStudy",
    "check_retraining",
    "retraining_shapley",
    "whole_run_shapley",
]
