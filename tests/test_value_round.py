import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import fedjax_value as fv
from fedjax_value import cli
from tests.toys import (
    KEY,
    VALIDATION,
    brute_shapley,
    close,
    network,
    numpy_value,
    round_game,
    round_parts,
)


def by_id(params, updates, sizes):
    ids = [f"site {number}" for number in range(len(sizes))]
    after = {name: {k: params[k] + updates[k][i] for k in updates} for i, name in enumerate(ids)}
    return params, after, dict(zip(ids, sizes.tolist(), strict=True)), VALIDATION


def values(*parts, model=network, **options):
    return fv.value_round(model, *by_id(*parts), metric=fv.negative_loss, **options)


def in_numpy(params, x):
    return np.tanh(x @ params["u"]) @ params["w"] + params["b"]


@pytest.mark.parametrize("options", [{}, {"model": in_numpy, "host": True}])
def test_a_small_round_is_exact_even_if_clients_send_only_what_they_train(options):
    params, updates, sizes = round_parts(4)
    still = updates | {"u": 0 * updates.pop("u")}
    truth = brute_shapley(lambda members: numpy_value(params, still, sizes, members), 4)
    result = values(params, updates, sizes, **options)
    table = result.table()
    assert list(table) == ["value", "stderr", "rank", "samples"] and table.index[3] == "site 3"
    close([table["value"], table["samples"]], [truth, sizes])
    assert table["rank"].idxmin() == table["value"].idxmax() and result.estimate.evaluations == 16


@pytest.mark.slow
def test_a_larger_one_gets_the_surrogate_s_values_whatever_the_padding():
    parts = round_parts(21, scale=0.1)
    found, plain = values(*parts), fv.surrogate_shapley(round_game(*parts), KEY, check=8)
    close([found.values, found.stderr], [plain.values, plain.stderr])
    close(found.values.sum(), found.about.joint - found.about.baseline)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(2, 3, 4, 5, 6), (7, 8), (21, 22, 24)])
def test_a_new_number_of_clients_compiles_nothing(counts, compilations):
    values(*round_parts(counts[0], scale=0.1))
    with compilations() as names:
        for count in counts[1:]:
            values(*round_parts(count, scale=0.1))
    assert names == []


@pytest.mark.slow
@pytest.mark.parametrize("linen", [False, True])
def test_a_flax_module_is_compiled_for_once(linen, compilations):
    module = nn.Dense(3) if linen else nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    before = module.init(KEY, VALIDATION[0]) if linen else nnx.state(module)
    after = {"a": jax.tree.map(lambda p: 2 * p, before)}
    problem = module, before, after, {"a": 1}, VALIDATION, "exact", fv.negative_loss
    fv.value_round(*problem)
    with compilations() as names:
        fv.value_round(*problem)
    assert names == []


@pytest.mark.slow
def test_flax_modules_of_both_kinds():
    x, sizes, steps = VALIDATION[0], {"a": 1, "b": 3}, {"a": 0.5, "b": -0.2}
    module = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    state = nnx.state(module)
    variables = {"params": nnx.to_pure_dict(state)}

    def result(model, before):
        after = {k: jax.tree.map(lambda p, s=s: p * (1 + s), before) for k, s in steps.items()}
        return fv.value_round(
            model, before, after, sizes, VALIDATION, metric=fv.negative_loss
        ).values

    def value(members):
        step = (
            np.average([[0.5, -0.2][i] for i in members], weights=[[1, 3][i] for i in members])
            if members
            else 0
        )
        return float(fv.negative_loss(module(x) * (1 + step), VALIDATION[1]))

    found = [result(nn.Dense(3), variables), result(module, state), result(module, module)]
    close(found, [brute_shapley(value, 2)] * 3)


@pytest.mark.slow
def test_excluded_clients_are_named_and_the_report_can_be_rebuilt(tmp_path):
    params, updates, sizes = round_parts(4)
    updates["w"][1, 0, 0], sizes[2] = np.inf, 0
    with pytest.warns(fv.ValuationWarning) as said:
        result = values(params, updates, sizes, method="duo", tau=0.5)
    assert [str(w.message)[7:15] for w in said] == ["'site 1'", "'site 2'"]
    close(result.values, fv.duo_shapley(round_game(params, updates, sizes), tau=0.5).values)
    page = result.report(tmp_path).read_text(encoding="utf-8")
    assert (
        "update do in its round" in page and "no basis for pay" in page and "by duo" in repr(result)
    )
    for pay in (result.payouts, lambda budget: result.report(tmp_path / "paid", budget)):
        with pytest.raises(fv.InputError, match="whole-run"):
            pay(10)
    assert not (tmp_path / "paid").exists()
    cli.main(["report", str(tmp_path)])
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == page


PARAMS, AFTER, SIZES, _ = by_id(*round_parts(2))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"after": [*AFTER.values()]}, "dicts by client id"),
        ({"sizes": {"site 0": 1}}, "no entry for the client 'site 1'"),
        ({"sizes": dict.fromkeys(SIZES, 0)}, "no client has both"),
        ({"sizes": SIZES | {"site 0": -1}}, "sizes must be finite"),
        (
            {"after": AFTER | {"site 1": {"z": np.ones(3)}}},
            "'site 1' has the key z, which the global",
        ),
        ({"after": AFTER | {"site 1": {"b": np.ones(4)}}}, r"'site 1' has shape \(4,\) at b"),
        ({"after": AFTER | {"site 1": {}}}, "'site 1' holds no arrays"),
        ({"method": "whole-run"}, "method must be one of"),
        ({"tau": 1}, "unexpected keyword argument 'tau'"),
    ],
)
def test_bad_rounds(change, message):
    arguments = {"before": PARAMS, "after": AFTER, "sizes": SIZES, "validation": VALIDATION}
    with pytest.raises(fv.InputError, match=message):
        fv.value_round(network, **arguments | change)
