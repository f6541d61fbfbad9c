import contextlib
import http.server
import json
import shutil
import signal
import socket
import struct
import threading
import time

import numpy as np
import psutil
import pytest
import tensorflow_datasets as tfds

from fedjax_value.data.sources import load_dataset, tfds_process
from fedjax_value.data.sources import tfds as source
from tests.data.sources.toy_shapes import IMAGES, ToyShapes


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


@pytest.mark.slow
def test_a_set_is_prepared_on_first_use(may_prepare, data_dir, capfd):
    assert_plain(load_dataset("toy_shapes"))
    assert list(data_dir.glob("toy_shapes/plain/1.2.0/*train.array_record*"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("config", "note", "rows"),
    [("withheld", "tested on its validation split", [10, 11]), ("train_only", "held out", [8, 9])],
)
def test_stand_ins_for_the_test_split(config, note, rows, data_dir):
    ToyShapes(data_dir=data_dir, config=config, file_format="array_record").download_and_prepare()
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


def test_without_array_record_a_set_is_prepared_as_tfrecords(may_prepare, monkeypatch, refusal):
    def prepare(make):
        raise RuntimeError(make().info.file_format.value)

    monkeypatch.setattr(source, "_has_array_record", lambda: False)
    monkeypatch.setattr(source, "prepare_in_subprocess", prepare)  # Writing them needs TensorFlow.
    assert refusal("toy_shapes").endswith(": tfrecord")


def test_a_builder_that_imports_tensorflow(refusal, monkeypatch):
    def info(self):
        raise ModuleNotFoundError("No module named 'tensorflow'")

    monkeypatch.setattr(ToyShapes, "_info", info)
    assert "needs TensorFlow" in refusal("toy_shapes")


def test_a_builder_in_the_user_s_script_is_prepared(may_prepare, monkeypatch):
    monkeypatch.setattr(ToyShapes, "__module__", "__main__")
    assert_plain(load_dataset("toy_shapes"))


@pytest.mark.slow
def test_what_a_killed_preparation_leaves_is_no_data_set(may_prepare, refusal, monkeypatch):
    assert "its process ended with status -9" in refusal("toy_shapes/killed")
    monkeypatch.setattr(source, "_has_tensorflow", lambda: False)
    assert "is not prepared" in refusal("toy_shapes/killed")


@pytest.fixture
def host(may_prepare, data_dir, monkeypatch):
    """`with host(answer) as asked:` serves the remote config, and lists the paths asked for."""

    @contextlib.contextmanager
    def serve(answer):
        asked, done = [], threading.Event()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                asked.append(self.path)
                with contextlib.suppress(ConnectionError):
                    answer(self)
                done.wait()

            def begin(self, length):
                self.send_response(200)
                self.send_header("Content-Length", length)
                self.end_headers()

            def log_message(self, *args):
                pass

        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            monkeypatch.setenv("TOY_URL", f"http://127.0.0.1:{server.server_port}")
            try:
                yield asked
                assert not psutil.pid_exists(int((data_dir / "pid").read_text()))
            finally:
                done.set()
                server.shutdown()

    return serve


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "seconds", "tries", "cause"),
    [
        # The other file's host stays silent, and is not waited for.
        (lambda r: r.path == "/images" and r.send_error(404), 60, 1, "HTTP code: 404"),
        (lambda r: r.send_error(503), 60, 3, "too many 503"),
        (lambda r: None, 0.5, 3, "timed out"),
        (lambda r: r.begin(100), 2, 1, "timed out"),
    ],
    ids=["gone", "down", "silent", "stalled"],
)
def test_a_failed_download_gives_up_soon(
    answer, seconds, tries, cause, host, refusal, data_dir, monkeypatch
):
    monkeypatch.setattr(tfds_process, "TIMEOUT_SECONDS", seconds)
    with host(answer) as asked:
        message = refusal("toy_shapes/remote")
    assert message.startswith("could not download and prepare toy_shapes/remote")
    assert cause in message
    assert asked.count("/images") == tries >= asked.count("/labels")
    assert not list(data_dir.glob("toy_shapes/remote/*"))


@pytest.mark.slow
def test_a_slow_download_outlasts_the_time_limit(host, monkeypatch):
    def trickle(request):
        request.begin(15)
        for _ in range(15):
            time.sleep(0.2)
            request.wfile.write(b"x")

    monkeypatch.setattr(tfds_process, "TIMEOUT_SECONDS", 2)
    with host(trickle) as asked:
        assert len(load_dataset("toy_shapes/remote").x_train) == 10
    assert sorted(asked) == ["/images", "/labels"]


@pytest.mark.slow
def test_an_interrupt_ends_the_download_and_leaves_no_folder(host, data_dir):
    def interrupt(request):
        if request.path == "/images":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # SIGINT may be ignored.
    try:
        with host(interrupt) as asked, pytest.raises(KeyboardInterrupt):
            load_dataset("toy_shapes/remote")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert asked.count("/images") == 1
    assert not list(data_dir.glob("toy_shapes/remote/*"))
