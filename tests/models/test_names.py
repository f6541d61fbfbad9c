import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.models.saved import matched, renamed

MODEL = {"body.weight": np.zeros(2), "head.weight": np.ones(2), "head.bias": np.zeros(3)}


@pytest.mark.parametrize(
    "wrap",
    [
        "module._orig_mod.{}".format,
        "_module.{}".format,
        "net.{}".format,
        "model._orig_mod.{}".format,
        lambda name: name.replace("body.", "body._orig_mod."),
        lambda name: name.replace("head.", "head._checkpoint_wrapped_module."),
    ],
)
def test_a_wrapper_on_either_side_changes_nothing(wrap):
    wrapped = {wrap(name): array for name, array in MODEL.items()}
    for given, like in [(wrapped, MODEL), (MODEL, wrapped)]:
        found = renamed("it", given, like)
        assert [*found] == [*like] and all(found[name] is like[name] for name in like)


def test_a_block_that_is_called_module_is_no_wrapper():
    like = {"weight": np.zeros(2), "module.weight": np.ones(2)}
    found = renamed("it", {f"module.{name}": array for name, array in like.items()}, like)
    assert all(found[name] is like[name] for name in like)


def test_peft_leaves_the_adapter_s_name_out_of_its_files():
    like = {"h.0.lora_A.default.weight": 1, "score.modules_to_save.default.weight": 2}
    assert renamed("it", {"h.0.lora_A.weight": 1, "score.weight": 2}, like) == like


def test_pytrees_are_matched_by_their_paths():
    params = {"head": {"weight": np.zeros(2), "bias": np.zeros(())}}
    found = matched("it", {"module.head.bias": 3.0}, params)
    assert found == {"head": {"weight": None, "bias": 3.0}}


@pytest.mark.parametrize(
    "names, message",
    [
        ([], "holds no arrays"),
        (["head.weight", "module.head.weight"], "has head.weight twice"),
        (["student.head.weight", "teacher.head.weight"], "the key student.head.weight"),
        (["weight"], "the key weight, which the global model lacks"),
        (["head.bias"], r"shape \(2,\) at head.bias"),
    ],
)
def test_what_cannot_be_placed_is_refused(names, message):
    with pytest.raises(fv.InputError, match=message):
        renamed("it", dict.fromkeys(names, np.zeros(2)), MODEL)
