"""Games of rounds that were trained elsewhere, for a model of any kind."""

import math
from typing import Any

from fedjax_value.core.checks import InputError
from fedjax_value.core.execution import AUTO, Execution
from fedjax_value.core.model import Model, forward
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree
from fedjax_value.games.mixture import MixtureGame
from fedjax_value.games.round import RoundGame, host_game
from fedjax_value.models import lora
from fedjax_value.models.flax import model_and_params
from fedjax_value.models.host import copied, is_a
from fedjax_value.models.saved import named_model, renamed


class ExternalModel:
    """A JAX function, an `fv.Model`, a Flax or PyTorch module, or with `host` any function.

    Attributes:
        params: The global model, as games take it.
        is_jax: Whether the model can be traced.
        products: Whether the server averages the products of low-rank adapters.
    """

    model: Any

    def __init__(self, model: Any, params: Any, host: bool = False, products: bool = False) -> None:
        self.is_jax, self._build = not host, host_game if host else RoundGame
        self.products = products
        if is_a(model, "torch.Module"):
            from fedjax_value.games.torch import torch_game
            from fedjax_value.models.torch import Network  # PyTorch is an extra.

            self.model = network = Network(model)
            # The scales that the model multiplies its adapters by, and the global model's own.
            self._used = self._scales = lora.scales_of(network.module)
            self._read, whose = network.read, "the global model"
            arrays, self._scales = network.read(params, whose), self._scales_of(params, whose)
            self.params = lora.rescaled(arrays, self._scales, self._used)
            self.is_jax, self._build = False, torch_game
        else:
            self._used = self._scales = lora.scales_of(params)
            model, self.params, read = model_and_params(model, params)
            self.model, self._read = named_model(model, self.params), lambda given, _: read(given)

    def read(self, given: Any, whose: object = "a saved model") -> PyTree:
        """A client's parameters in the form of `params`, with its own scales of its adapters."""
        arrays, scales = self._read(given, whose), self._scales_of(given, whose)
        for name, scale in scales.items():
            if not self.products and not math.isclose(scale, self._scales[name]):
                raise InputError(
                    f"{whose} scales {name} by {scale:g} and the global model by "
                    f"{self._scales[name]:g}, since their lora_alpha or use_rslora differ. Such "
                    'factors have no one mean: pass lora="products", or --lora products'
                )
        if scales == self._used:
            return arrays
        return lora.rescaled(renamed(whose, arrays, self.params), scales, self._used)

    def _scales_of(self, given: Any, whose: object) -> dict[str, float]:
        """Its adapters' scales, by the model's names. By default they are the global model's."""
        scales = lora.scales_of(given)
        own = renamed(whose, scales, self._used) if scales and self._used else {}
        return self._scales | own

    def predict(self, x: PyTree) -> Any:
        """The global model's outputs."""
        if self.is_jax:
            return forward(self.model, self.params, x)
        if isinstance(self.model, Model):
            return self.model.apply(copied(self.params), x)
        return self.model(self.params, x)

    def game(
        self, round: Round, validation: Any, execution: Execution = AUTO, **options: Any
    ) -> MixtureGame:
        """The round's game. The `options` are `metric` and `server_step`."""
        build: Any = self._build
        parts = self.model, round.params, round.sent, round.sizes, validation
        return build(*parts, execution=execution, **options)
