"""Every socket here meets only a sender that the test starts, on a free loopback port."""

import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import layoutopt
from layoutopt.cli.main import main
from layoutopt.tools.stats.defaults import DEFAULT_URL
from layoutopt.tools.stats.stream import Endpoint, endpoints
from tools.building import channels_last_model, header, multipart, single

zmq = pytest.importorskip("zmq")

IMAGES = np.arange(24, dtype="u1").reshape(4, 2, 3)
MESSAGE = multipart(IMAGES, np.array([3, -1, 0, 8], "i4"), labels=["", "label"])


@contextmanager
def pushing(*messages):
    """Sends each message once to whoever connects, and then falls silent."""
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.linger, sender.sndtimeo = 0, 10_000
        port = sender.bind_to_random_port("tcp://127.0.0.1")
        thread = threading.Thread(target=lambda: list(map(sender.send_multipart, messages)))
        thread.start()
        try:
            yield f"zrpull://127.0.0.1:{port}"
        finally:
            thread.join()


@contextmanager
def repeating(kind, binds):
    """Sends MESSAGE again and again. Yields the port."""
    done = threading.Event()
    with zmq.Context() as context, context.socket(kind) as sender:
        sender.linger = 0
        if binds:
            port = sender.bind_to_random_port("tcp://127.0.0.1")
        else:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            sender.connect(f"tcp://127.0.0.1:{port}")

        def send():
            while not done.wait(0.002):
                with suppress(zmq.Again):
                    sender.send_multipart(MESSAGE, zmq.NOBLOCK)

        thread = threading.Thread(target=send)
        thread.start()
        try:
            yield port
        finally:
            done.set()
            thread.join()


def test_the_default_is_that_of_tensorstat():
    assert endpoints(DEFAULT_URL) == [Endpoint("SUB", False, "tcp://127.0.0.1:7880")]


def test_with_no_source_the_default_is_listened_to(monkeypatch, capsys):
    with repeating(zmq.PUB, binds=True) as port:
        monkeypatch.setattr(
            "layoutopt.tools.stats.gatherer.DEFAULT_URL", f"zsub://127.0.0.1:{port}"
        )
        assert main(["stats", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["batches"] == 20


def test_urls_are_parsed():
    assert endpoints("zpull+ipc://a{08..10}") == [
        Endpoint("PULL", True, f"ipc://a{number}") for number in ("08", "09", "10")
    ]
    assert len(endpoints("zsub://{a,b}:1{0..2}")) == 6
    for url in ("zpub://a:1", "zsub://a", "zsub://a:70000", "zsub://a:{1..99999999999999999999}"):
        with pytest.raises(layoutopt.OptionError):
            endpoints(url)


@pytest.mark.parametrize(
    ("scheme", "kind", "binds"),
    [
        ("zsub", zmq.PUB, True),
        ("zrsub", zmq.PUB, False),
        ("zpull", zmq.PUSH, False),
        ("zrpull", zmq.PUSH, True),
    ],
)
def test_each_scheme_meets_its_sender(scheme, kind, binds):
    with repeating(kind, binds) as port:
        result = layoutopt.stats(f"{scheme}://127.0.0.1:{port}")
    assert (result.batches, result.samples) == (20, 80)
    assert result.tensors["0"].std == pytest.approx(IMAGES.std())
    assert (result.tensors["label"].min, result.tensors["label"].active) == (-1, 0.5)


def test_several_urls_and_both_framings():
    with pushing(multipart(np.ones(2))) as one, pushing(single(np.full(2, 3.0))) as other:
        assert layoutopt.stats([one, other], count=2).tensors["0"].mean == 2


def test_raw_and_unbatched(capsys):
    with pushing(MESSAGE, MESSAGE, MESSAGE) as url:
        assert main(["stats", url, "-r", "-b", "-c", "3", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["tensors"], printed["samples"], printed["bytes"]) == ({}, 3, 3 * 40)
    assert printed["batches_per_second"] > 0


def test_images_and_labels_go_through_a_model():
    images = np.arange(210, dtype="u1").reshape(2, 5, 7, 3)
    with pushing(multipart(images, np.zeros(2, "i4"))) as url:
        result = layoutopt.stats(url, model=channels_last_model(), count=1)
    assert result.tensors["a"].mean == images.mean()


def test_silence_times_out():
    with pushing() as url, pytest.raises(layoutopt.LayoutoptError, match=r"timed out.*0\.1 s"):
        layoutopt.stats(url, timeout=0.1)


def test_a_malformed_message_is_named_after_what_was_gathered(capsys):
    with pushing(MESSAGE, [header("c8", [1]), bytes(8)]) as url:
        assert main(["stats", url, "--json"]) == 2
    out, err = capsys.readouterr()
    assert json.loads(out)["batches"] == 1
    assert f"message 2 from {url} is malformed: the dtype code 'c8' is unknown" in err


def test_a_missing_extra_is_named(monkeypatch):
    with pushing() as url, monkeypatch.context() as patch:
        patch.setitem(sys.modules, "zmq", None)
        with pytest.raises(layoutopt.LayoutoptError, match=r"layoutopt\[stream\]"):
            layoutopt.stats(url)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_prints_what_was_gathered():
    with repeating(zmq.PUB, binds=True) as port:
        words = ["stats", f"zsub://127.0.0.1:{port}", "-c", "1000000", "--every", "200", "--json"]
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        command = [sys.executable, "-m", "layoutopt", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            signal.signal(signal.SIGINT, previous)
            first = process.stdout.readline()
            threading.Event().wait(0.05)
            process.send_signal(signal.SIGINT)
            last = json.loads((first + process.stdout.read()).splitlines()[-1])
    assert process.returncode == 130
    assert last["batches"] >= 200
    assert last["tensors"]["0"]["elements"] == last["batches"] * IMAGES.size
