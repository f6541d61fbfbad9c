import errno
import functools
import json

import jax
import numpy as np
import optax
import pytest

import fedjax_value as fv
from fedjax_value.training import signatures
from fedjax_value.training.checkpoint import Store
from fedjax_value.training.storage import as_json, difference, signature
from tests.toys import KEY, VALIDATION, close, federation, linear, model

FED = fv.fedavg(linear, learning_rate=0.1, local_epochs=1)
CLIENTS = federation([5, 9, 6, 4])


def value(round, key):
    parts = round.params, round.updates, round.sizes
    game = fv.RoundGame(linear, *parts, VALIDATION, metric=fv.negative_loss)
    return {"z": fv.duo_shapley(game), "a": fv.random_values(game, key)}


def halved(outputs, y):
    return fv.cross_entropy(outputs, y) / 2


def run(path=None, stop=None, fed=FED, clients=CLIENTS, rounds=5, seen=None, **changes):
    def on_round(report):
        if report.round.index == stop:
            raise KeyboardInterrupt
        (seen if seen is not None else []).append(int(report.round.index))
        return {"z": (report.state.params["b"], "text"), 3: [None, 1.5]}

    hooks = {"value": value, "policy": fv.policies.duo_selection(share=0.5, every=2)} | changes
    saved = path and fv.Checkpoint(path, every=0)
    start = fed, model(), clients, KEY
    return fv.simulate(*start, rounds=rounds, on_round=on_round, checkpoint=saved, **hooks)


def same(first, second):
    close([first.params, first.ledgers], [second.params, second.ledgers], 0)
    assert list(first.ledgers) == list(second.ledgers) == ["z", "a"]
    for one, other in zip(first.history, second.history, strict=True):
        assert list(one.notes) == ["z", 3] and one.notes["z"][1:] == ("text",)
        close([one.estimates, one.notes["z"][0]], [other.estimates, other.notes["z"][0]], 0)


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_repeats_no_round(tmp_path):
    seen = []
    for stop in (0, 1, 3):
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, stop, seen=seen)
    # What a kill in the middle of a save leaves behind.
    (tmp_path / "4.orbax-checkpoint-tmp").mkdir()
    same(run(tmp_path, seen=seen), run())
    assert seen == [0, 1, 2, 3, 4] and [path.name for path in tmp_path.iterdir()] == ["5"]


def test_a_write_that_fails_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left")

    run(tmp_path, rounds=2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"cannot write.*No space"):
        patch.setattr("tempfile.TemporaryFile", full)
        run(tmp_path)
    same(run(tmp_path, rounds=3), run(rounds=3))


@pytest.mark.slow
def test_another_configuration_is_refused_by_name(tmp_path):
    run(tmp_path, rounds=2)
    for changes, message in [
        ({"fed": fv.fedavg(linear, local_epochs=1)}, "learning_rate 0.1, not 0.01"),
        ({"clients": federation([5, 9, 4, 6])}, "clients"),
        ({"policy": None}, "a different policy"),
        ({"value": fv.valued_by("solo", FED, VALIDATION)}, "a different valuation method"),
        ({"policy": fv.policies.duo_selection(share=0.25, every=2)}, "a different policy"),
        ({"fed": fv.fedavg(linear, learning_rate=0.1, local_epochs=1, loss=halved)}, "rent loss"),
        ({"rounds": 1}, "after 2 rounds, not 1"),
    ]:
        with pytest.raises(fv.InputError, match=message):
            run(tmp_path, **changes)
    path = tmp_path / "2/record/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(fv.InputError, match="format version 99"):
        run(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["optimizer", "server_optimizer"])
def test_another_optimiser_is_refused_and_the_same_one_made_anew_is_not(role, tmp_path):
    def train(optimizer):
        fed = fv.fedavg(linear, local_epochs=1, **{role: optimizer})
        return fv.simulate(fed, model(), CLIENTS, KEY, rounds=1, checkpoint=tmp_path).params

    close(train(optax.adam(0.01)), train(optax.adam(0.01)), 0)
    for other in (optax.adam(0.02), optax.adam(0.01, b1=0.5), optax.adamw(0.01, weight_decay=0.1)):
        with pytest.raises(fv.InputError, match=r"a different (server )?optimiser"):
            train(other)


def test_a_policy_of_one_s_own_is_known_by_its_source_and_its_settings():
    def powered(power):
        calls = 0

        def weigh(state, round, estimate):
            nonlocal calls
            calls += 1
            return power

        return fv.Policy(weigh=weigh)

    used, other = powered(1), fv.Policy(weigh=lambda *_: None)
    saved = {"policy": signatures.of_policy(used)}
    used.weigh(None, None, None)
    for policy, differs in [(used, False), (powered(1), False), (powered(2), True), (other, True)]:
        assert bool(difference(saved, {"policy": signatures.of_policy(policy)})) == differs


def test_the_ready_policies_keep_the_names_that_checkpoints_hold():
    (seen,) = signatures.of_policy(fv.policies.afedsv_plus(participation=0.5)).values()
    assert (seen["select"], seen["select.chances.rule"]) == ("_policy", "_proportional")


def test_every_way_to_value_weigh_or_corrupt_has_a_signature_of_its_own():
    def own(method, **options):
        return lambda round, key: method(fv.round_game(FED, round, VALIDATION), **options)

    def tuned(tau):
        return lambda round, key: fv.duo_shapley(fv.round_game(FED, round, VALIDATION), tau=tau)

    def named(method, validation=VALIDATION, **options):
        return fv.valued_by(method, FED, validation, **options)

    def signed():
        fewer, ready = jax.tree.map(lambda leaf: leaf[1:], VALIDATION), fv.policies
        values = [None, value, own(fv.solo), own(fv.exact_shapley), tuned(0.3), tuned(0.5)]
        values += [named("solo"), named("duo"), named("duo", tau=0.3), named("duo", fewer)]
        values += [named("duo", metric=fv.auroc), named("duo", metric=halved), named("or")]
        values += [named(lambda game: fv.solo(game)), named(lambda game, rng: fv.fedsv(game, rng))]
        values += [named(functools.partial(fv.duo_shapley, tau=tau)) for tau in (0.6, 0.7)]
        policies = [ready.afedsv(participation=share) for share in (0.5, 1)]
        policies += [ready.afedsv_plus(participation=0.5)]
        policies += [ready.s_fedavg(participation=0.5, mix=mix) for mix in (None, 0.5)]
        policies += [ready.fitted(linear, rows) for rows in (VALIDATION, fewer)]
        noises = [fv.noisy_updates(*who, sigma=s) for *who, s in [([0, 1], 1), ([0, 1], 2)]]
        noises += [fv.noisy_updates([1, 0], sigma=1)]
        return (
            [signatures.of_valuation(each) for each in values],
            [signatures.of_policy(each) for each in policies],
            [signature(**signatures.described(corrupt=each)) for each in noises],
        )

    for saved, now in zip(signed(), signed(), strict=True):
        same = [[not difference(as_json({"it": a}), {"it": b}) for a in saved] for b in now]
        assert np.array_equal(same, np.eye(len(now)))


@pytest.mark.slow
def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    def store():
        return Store(fv.Checkpoint(tmp_path, config={"rate": 0.1}))

    tree, rng = {"w": np.random.default_rng(1).normal(size=400)}, np.random.default_rng(0)
    store().save(1, tree, ["log"])
    files, causes = [path for path in sorted(tmp_path.rglob("*")) if path.is_file()], []
    for path in files * 4:
        whole = path.read_bytes()
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            found, log, _ = store().load({"w": np.zeros(400)})
            assert np.array_equal(found["w"], tree["w"]) and log == ["log"]
        except fv.InputError as error:
            causes.append(str(error))
        path.write_bytes(whole)
    assert any("checksum shows damage" in cause for cause in causes)


@pytest.mark.slow
def test_a_folder_with_something_that_orbax_would_delete_and_a_url_are_refused(tmp_path):
    (tmp_path / "0").mkdir()
    for path, message in {tmp_path: "no checkpoint", "gs://bucket/run": "mounted folder"}.items():
        with pytest.raises(fv.InputError, match=message):
            run(path)
    assert (tmp_path / "0").is_dir()


@pytest.mark.slow
def test_sample_values_resume(tmp_path):
    def stop(report):
        if report.round.index == 2:
            raise KeyboardInterrupt

    def ripple(**options):
        start = FED, model(), CLIENTS, VALIDATION, jax.random.PRNGKey(0)
        return fv.ripple_shapley(*start, rounds=4, variant="sweep", **{"depth": 2} | options)

    with pytest.raises(KeyboardInterrupt):
        ripple(on_round=stop, checkpoint=fv.Checkpoint(tmp_path, every=0))
    with pytest.raises(fv.InputError, match="depth 2, not 3"):
        ripple(depth=3, checkpoint=tmp_path)
    assert np.array_equal(ripple(checkpoint=tmp_path).values, ripple().values)


@pytest.mark.slow
@pytest.mark.parametrize("saves", [2, 5])
def test_exact_influence_resumes_in_either_pass(saves, tmp_path, interrupted):
    def influence(**options):
        return fv.exact_influence(FED, model(), CLIENTS, VALIDATION, KEY, rounds=3, **options)

    with interrupted(saves):
        influence(checkpoint=fv.Checkpoint(tmp_path, every=0))
    with pytest.raises(fv.InputError, match="target"):
        influence(checkpoint=tmp_path, target="trajectory")
    close(influence(checkpoint=tmp_path), influence(), 0)
