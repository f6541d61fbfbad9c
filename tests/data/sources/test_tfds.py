import http.server
import json
import shutil
import socket
import struct
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from fedjax_value.data.sources import load_dataset
from fedjax_value.data.sources import tfds as source

IMAGES = np.random.default_rng(0).integers(0, 256, (14, 6, 5, 3), dtype=np.uint8)
TRAIN, REST = range(10), range(10, 14)


class ToyShapes(tfds.core.GeneratorBasedBuilder):
    """Yields PIL images, which TFDS can prepare without TensorFlow."""

    VERSION = tfds.core.Version("1.2.0")
    BUILDER_CONFIGS = tuple(
        tfds.core.BuilderConfig(name=name) for name in ("plain", "withheld", "train_only", "remote")
    )
    url = None

    def _info(self):
        features = {
            "photo": tfds.features.Image(shape=(6, 5, 3)),
            "shape": tfds.features.ClassLabel(names=["square", "circle"]),
        }
        return self.dataset_info_from_configs(
            features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager):
        config = self.builder_config.name
        if config == "remote":
            dl_manager.download([f"{self.url}/images", f"{self.url}/labels"])
        splits = {"train": self._generate_examples(TRAIN)}
        if config != "train_only":
            splits["test"] = self._generate_examples(REST, labelled=config == "plain")
        if config == "withheld":
            splits["validation"] = self._generate_examples(REST[:2])
        return splits

    def _generate_examples(self, rows, labelled=True):
        for i in rows:
            yield i, {"photo": Image.fromarray(IMAGES[i]), "shape": i % 2 if labelled else -1}


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    """An empty TFDS_DATA_DIR, no TensorFlow, and no host but this one."""
    resolve, hosts = socket.getaddrinfo, set()

    def only_loopback(host, *args, **kwargs):
        hosts.add(host)
        assert host == "127.0.0.1"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(source, "_has_tensorflow", lambda: False)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    yield tmp_path
    assert hosts <= {"127.0.0.1"}


@pytest.fixture
def may_prepare(monkeypatch):
    monkeypatch.setattr(source, "_has_tensorflow", lambda: True)


@pytest.fixture
def prepared(data_dir):
    builder = ToyShapes(data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare()
    return builder


def assert_plain(data):
    assert data.name == "toy_shapes/plain (tensorflow-datasets 1.2.0)"
    assert data.class_names == ("square", "circle")
    np.testing.assert_array_equal(np.concatenate([data.x_train, data.x_test]), IMAGES)
    assert [*data.y_train, *data.y_test] == [0, 1] * 7


def test_a_prepared_read_only_set_loads_quietly(prepared, data_dir, capfd):
    def listing():
        return {path: path.stat().st_mtime_ns for path in data_dir.rglob("*")}

    before = listing()
    for path in before:
        path.chmod(0o555)
    capfd.readouterr()
    for name in ("toy_shapes", "toy_shapes/plain", "toy_shapes:1.*.*", prepared.data_dir):
        assert_plain(load_dataset(name))
    assert listing() == before
    assert capfd.readouterr() == ("", "")


def test_a_set_is_prepared_on_first_use(may_prepare, data_dir, capfd):
    assert_plain(load_dataset("toy_shapes"))
    assert list(data_dir.glob("toy_shapes/plain/1.2.0/*train.array_record*"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("config", "note", "rows"),
    [("withheld", "tested on its validation split", [10, 11]), ("train_only", "held out", [8, 9])],
)
def test_stand_ins_for_the_test_split(config, note, rows, may_prepare):
    data = load_dataset(f"toy_shapes/{config}")
    assert note in data.name
    np.testing.assert_array_equal(data.x_test, IMAGES[rows])


def test_tfrecords_load_without_tensorflow(prepared, data_dir, refusal):
    raw = tfds.decode.DeserializeMethod.RAW_BYTES
    folder = data_dir / "toy_shapes/plain/1.2.0"
    for split in ("test", "train"):
        records = prepared.as_data_source(split, deserialize_method=raw)
        file = folder / f"toy_shapes-{split}.tfrecord-00000-of-00001"
        file.write_bytes(b"".join(struct.pack(f"<Q4x{len(r)}s4x", len(r), r) for r in records))
    for shard in folder.glob("*.array_record*"):
        shard.unlink()
    info = folder / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    assert_plain(load_dataset("toy_shapes"))

    file.write_bytes(file.read_bytes()[:-9])
    assert f"{file} is truncated" in refusal("toy_shapes")
    file.write_bytes(b"")
    assert "holds 0 of 10 samples" in refusal("toy_shapes")


@pytest.mark.parametrize("pattern", ["*train.array_record*", "dataset_info.json"])
def test_a_truncated_file_names_the_folder(pattern, prepared, data_dir, refusal):
    [file] = (data_dir / "toy_shapes/plain/1.2.0").glob(pattern)
    file.write_bytes(file.read_bytes()[:100])
    assert str(data_dir) in refusal("toy_shapes")


def test_the_size_limit_counts_only_the_splits_that_are_read(prepared, refusal):
    file = prepared.data_path / "dataset_info.json"
    info = json.loads(file.read_text())
    info["splits"].append({"name": "unlabelled", "numBytes": 2**40, "shardLengths": [5]})
    file.write_text(json.dumps(info))
    assert_plain(load_dataset("toy_shapes"))
    info["splits"][0]["numBytes"] = 2**40
    file.write_text(json.dumps(info))
    assert "over the limit" in refusal("toy_shapes")


def test_a_set_whose_builder_is_not_installed_loads(prepared, data_dir):
    shutil.move(data_dir / "toy_shapes", data_dir / "someone_elses")
    assert_plain(load_dataset("someone_elses"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mnist", 'needs TensorFlow: run pip install ".[tensorflow]"'),
        ("cifar10:3.0.2", "needs TensorFlow"),
        ("fashionmnist", "did you mean fashion_mnist?"),
        ("data/mnist", "no such file or folder: data/mnist"),
        ("imdb_reviews", "imdb_reviews is not an image classification set"),
        ("toy_shapes/other", "no config other, only ['plain', "),
        ("toy_shapes:9.0.0", "cannot be loaded at version 9.0.0"),
    ],
)
def test_names_that_cannot_load(name, cause, refusal, data_dir):
    assert cause in refusal(name)
    assert not list(data_dir.iterdir())


def test_a_builder_that_imports_tensorflow(refusal, monkeypatch):
    def info(self):
        raise ModuleNotFoundError("No module named 'tensorflow'")

    monkeypatch.setattr(ToyShapes, "_info", info)
    assert "needs TensorFlow" in refusal("toy_shapes")


@pytest.mark.parametrize(
    ("images", "labels"), [(404, 404), (404, 503), (None, None)], ids=["gone", "down", "silent"]
)
def test_a_failed_download_gives_up_soon(images, labels, may_prepare, refusal, monkeypatch):
    statuses, requests, done = {"/images": images, "/labels": labels}, [], threading.Event()
    both_asked = threading.Barrier(2)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if (status := statuses[self.path]) is None:
                done.wait()
                return
            if requests.count(self.path) == 1:
                both_asked.wait(5)
            self.send_error(status)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(ToyShapes, "url", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(source, "_TIMEOUT_SECONDS", 5 if images else 0.2)
        try:
            message = refusal("toy_shapes/remote")
            tries = requests.count("/labels")
        finally:
            done.set()
            server.shutdown()
    assert message.startswith("could not download and prepare toy_shapes/remote")
    # The second file's tries are over too, so nothing is left running.
    assert tries == (1 if labels == 404 else 3)
