"""Tables of predictions meet the right labels, or are refused."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax

import fedjax_value as fv
from fedjax_value.data.tables import Reading
from fedjax_value.data.tables.outputs import ValidationLabels

TABLE = pd.DataFrame({"label": [0, 1, 1, 0, 1], "p1": [0.1, 0.9, 0.8, 0.3, 0.4]})
SAMPLED = TABLE.set_axis([57, 3, 99, 12, 40])


@pytest.fixture
def read(tmp_path):
    def read(labels, predictions):
        labels.drop(columns="p1").to_csv(tmp_path / "labels.csv")
        predictions.to_csv(path := tmp_path / "A.csv")
        _, found, notes = ValidationLabels(tmp_path / "labels.csv", "label", Reading()).outputs(
            [path], "auto"
        )
        return found[path][:, 1], " ".join(notes)

    return read


@pytest.mark.parametrize(
    "labels, predictions, how",
    [
        (SAMPLED, SAMPLED.sort_index(), "id"),
        (TABLE, TABLE[::-1], "id"),
        (SAMPLED, TABLE, "position"),
        (SAMPLED.rename_axis("id"), SAMPLED.rename_axis("patient_id")[::-1], "id"),
        (
            SAMPLED.rename_axis("id"),
            pd.DataFrame({"y_pred": [0, 1, 1, 0, 0], "y": TABLE["p1"]}),
            "position",
        ),
    ],
)
def test_rows_are_matched(labels, predictions, how, read):
    found, notes = read(labels, predictions)
    np.testing.assert_array_equal(found, TABLE["p1"])
    assert f"by {how}" in notes


@pytest.mark.parametrize(
    "labels, predictions, message",
    [
        (TABLE[::-1], TABLE[["p1"]], "has those numbers shuffled"),
        (SAMPLED, TABLE.sort_values("p1", ignore_index=True), "line 3: label '0' is not the label"),
        (SAMPLED.rename_axis("id"), TABLE.rename_axis("patient_id"), "or is not in"),
    ],
)
def test_rows_that_may_be_in_another_order_are_refused(labels, predictions, message, read):
    with pytest.raises(fv.InputError, match=message):
        read(labels, predictions)


RNG = np.random.default_rng(0)
Y, IDS = RNG.integers(2, size=80), RNG.permutation(900)[:80]
CHANCES = {name: expit(3 * Y - 1.5 + RNG.normal(size=80)).round(2) for name in "AB"}
SHUFFLE = RNG.permutation(80)


@pytest.fixture
def folder(tmp_path):
    """Saves two models' tables, and returns the classes, the labels, the kind and the outputs."""

    def folder(labels, form, kind="auto", suffix="csv", **saving):
        pd.DataFrame(labels).to_csv(tmp_path / "labels.csv", index=False)
        paths = [tmp_path / f"{name}.{suffix}" for name in CHANCES]
        for path, (name, p) in zip(paths, CHANCES.items(), strict=True):
            if isinstance(table := form(name, p), str):
                path.write_text(table)
            elif suffix == "csv":
                pd.DataFrame(table).to_csv(path, index=False, **saving)
            else:
                table.to_parquet(path)
        answers = ValidationLabels(tmp_path / "labels.csv", "label", Reading())
        kind, found, _ = answers.outputs(paths, kind)
        return answers.class_names, answers.y, kind, np.array([*found.values()])

    return folder


def moved(name, **columns):
    """B's rows are in another order."""
    return pd.DataFrame(columns).iloc[SHUFFLE if name == "B" else slice(None)]


def commas(p):
    return [str(cell).replace(".", ",") for cell in p]


FORMS = {
    "signs": ({}, lambda _, p: {"p1": [f"{100 * c:.1f} %" for c in p]}),
    "no signs": ({}, lambda _, p: {"score": (100 * p).round().astype(int)}),
    "two in percent": ({}, lambda _, p: {"p0": 100 - 100 * p, "p1": 100 * p}),
    "sign in the title": ({}, lambda _, p: {"p1 (%)": 100 * p}),
    "one in percent": ({}, lambda name, p: {"p1": p * (100 if name == "A" else 1)}),
    "bare commas": ({}, lambda _, p: "\n".join(["p1", *commas(p)])),
    "commas under a title": ({}, lambda _, p: "\n".join(["Model", "", "p1", *commas(p)])),
    "a comma after each": ({}, lambda _, p: ",\n".join(["p1", *map(str, p), ""])),
    "remarks": ({}, lambda _, p: {"model": "forest", "score": p, "notes": ""}),
    "quoted commas": ({}, lambda _, p: {"p1": commas(p)}),
    "commas in one column": ({}, lambda _, p: {"p0": 1 - p, "p1": commas(p)}),
    "any name": ({"Fall": IDS}, lambda name, p: moved(name, Fall=IDS, score=p)),
    "two names": ({"Fall": IDS}, lambda name, p: moved(name, tag=IDS, score=p)),
    "lost zeros": ({"id": [f"{n:05}" for n in IDS]}, lambda name, p: moved(name, id=IDS, p1=p)),
    "words": (
        {"image": [f"{n}.png" for n in IDS]},
        lambda m, p: moved(m, f=[f"{n}.png" for n in IDS], p=p),
    ),
    "no id in the labels": ({}, lambda _, p: {"tag": IDS, "score": p}),
    "a feature in both": ({"age": IDS % 7}, lambda _, p: {"age": IDS % 7, "score": p}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_probabilities(name, folder):
    more, form = FORMS[name]
    _, _, kind, found = folder({"label": Y, **more}, form)
    assert kind == "probabilities"
    np.testing.assert_allclose(found[..., 1], [*CHANCES.values()], atol=1e-12)


@pytest.mark.parametrize(
    "more, form, message",
    [
        ({}, lambda name, p: moved(name, tag=IDS, p1=p), "ids in different orders"),
        ({}, lambda name, p: {"p1": np.sort(p) if name == "B" else p}, "B.csv is sorted by its"),
        ({"age": IDS % 7}, lambda name, p: moved(name, age=IDS % 7, p1=p), "in another order"),
        ({"Fall": IDS}, lambda _, p: {"Fall": IDS + 1, "score": p}, "or is not in"),
        (
            {"Unnamed: 0": range(80)},
            lambda _, p: {"id": SHUFFLE, "p1": p},
            "has those numbers shuffled",
        ),
        ({}, lambda _, p: {"score": 10 * p}, "neither probabilities nor plainly logits"),
        ({}, lambda name, p: {"p1": 100 * p if name == "A" else logit(p)}, "save them alike"),
        ({}, lambda _, p: {"score": 1 - p}, "taken for the class . fit"),
        (
            {},
            lambda _, p: {"prediction": 1 + (p > 0.5)},
            "taken for the class|written as the labels",
        ),
        (
            {},
            lambda _, p: "\n".join(
                ["p0,p1", *map(",".join, zip(commas(1 - p), commas(p), strict=True))]
            ),
            "decimal comma",
        ),
    ],
)
def test_what_could_be_misread_is_refused(more, form, message, folder):
    with pytest.raises(fv.InputError, match=message):
        folder({"label": Y, **more}, form)


def test_a_parquet_file_s_index_shows_that_it_was_sorted(folder):
    with pytest.raises(fv.InputError, match="order"):
        folder({"label": Y}, lambda name, p: moved(name, p1=p), suffix="parquet")


def test_small_percentages_are_asked_for(folder):
    found = folder({"label": Y}, lambda _, p: {"p1": 10 * p}, "percent")[3]
    np.testing.assert_allclose(found[0, :, 1], CHANCES["A"] / 10)


@pytest.mark.parametrize("classes", [["high", "low", "mid"], ["2", "9", "10"]])
@pytest.mark.parametrize("absent", range(3))
@pytest.mark.parametrize("form", ["probabilities", "prefixed", "logits", "classes"])
def test_a_class_that_only_the_models_know(classes, absent, form, folder):
    y, names = np.delete(range(3), absent)[Y], np.array(classes)
    logits = 2 * np.eye(3)[y] + np.random.default_rng(1).normal(size=(80, 3))
    chances, top = softmax(logits, 1), logits.argmax(1)
    table, expected = {
        "probabilities": (pd.DataFrame(chances, columns=names).assign(pred=names[top]), chances),
        "prefixed": (pd.DataFrame(100 * chances, columns=names).add_prefix("prob_"), chances),
        "logits": (pd.DataFrame(logits, columns=names).iloc[:, ::-1], logits),
        "classes": ({"prediction": names[top]}, np.eye(3)[top]),
    }[form]
    found = folder({"label": names[y]}, lambda *_: table)
    assert found[0] == tuple(classes) and found[1].tolist() == y.tolist()
    np.testing.assert_allclose(found[3][0], expected, atol=1e-12)


def test_columns_numbered_from_0_are_not_matched_to_classes_from_1(folder):
    with pytest.raises(fv.InputError, match="taken for the class"):
        folder({"label": Y + 1}, lambda _, p: np.c_[0.9 - 0.9 * p, 0.9 * p, 0 * p + 0.1])
