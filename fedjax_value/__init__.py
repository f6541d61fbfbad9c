"""Who helped, and by how much: client and sample values for federated learning, in JAX."""

from fedjax_value import models
from fedjax_value.client_value.duo import duo_shapley, leave_one_out, solo
from fedjax_value.client_value.exact import exact_shapley
from fedjax_value.client_value.games import Game, OutputGame
from fedjax_value.client_value.round_game import RoundGame
from fedjax_value.core.checks import InputError, ValuationWarning
from fedjax_value.core.execution import Execution
from fedjax_value.core.metrics import accuracy, cross_entropy, negative_loss
from fedjax_value.core.model import Model
from fedjax_value.core.rewrite import for_cpu
from fedjax_value.core.round import Estimate, Round
from fedjax_value.data.clients import Clients
from fedjax_value.data.corruptions import noisy_updates
from fedjax_value.data.partitions import dirichlet_partition, shard_partition
from fedjax_value.data.sources import Dataset, load_dataset
from fedjax_value.training.fedavg import FedAvg, State, fedavg
from fedjax_value.training.ledger import Ledger, moving_average
from fedjax_value.training.loop import Report, Run, simulate
from fedjax_value.training.policy import Policy

__all__ = [
    "Clients",
    "Dataset",
    "Estimate",
    "Execution",
    "FedAvg",
    "Game",
    "InputError",
    "Ledger",
    "Model",
    "OutputGame",
    "Policy",
    "Report",
    "Round",
    "RoundGame",
    "Run",
    "State",
    "ValuationWarning",
    "accuracy",
    "cross_entropy",
    "dirichlet_partition",
    "duo_shapley",
    "exact_shapley",
    "fedavg",
    "for_cpu",
    "leave_one_out",
    "load_dataset",
    "models",
    "moving_average",
    "negative_loss",
    "noisy_updates",
    "shard_partition",
    "simulate",
    "solo",
]
