"""Receives batches from tensorcom senders over ZeroMQ."""

import itertools
import re
from collections.abc import Generator, Sequence
from typing import NamedTuple

from layoutopt.errors import OptionError
from layoutopt.tools.stats.batches import Batch, SourceError
from layoutopt.tools.stats.tenbin import decode

_QUEUED_MESSAGES = 32  # bounds memory when the sender is the faster side
_MAX_URLS = 1024
_LONGEST_POLL_MS = 2**31 - 1
_URL = re.compile(r"(?P<scheme>[a-z]+)(?P<ipc>\+ipc)?://(?P<place>.*)", re.DOTALL)
_BRACES = re.compile(r"\{(?:(?P<first>[0-9]+)\.\.(?P<last>[0-9]+)|(?P<list>[^{}]*,[^{}]*))\}")


class Endpoint(NamedTuple):
    socket_type: str
    binds: bool
    address: str


_SCHEMES = {
    "zsub": ("SUB", False),
    "zrsub": ("SUB", True),
    "zpull": ("PULL", True),
    "zrpull": ("PULL", False),
}


def is_url(source: object) -> bool:
    return isinstance(source, str) and _URL.fullmatch(source) is not None


def endpoints(url: str) -> list[Endpoint]:
    """Returns the addresses that `url` stands for, and how to listen on each.

    >>> [endpoint.address for endpoint in endpoints("zpull://localhost:900{0..1}")]
    ['tcp://localhost:9000', 'tcp://localhost:9001']
    """
    found = _URL.fullmatch(url)
    if found is None or found["scheme"] not in _SCHEMES:
        raise OptionError(f"cannot receive from {url!r}: the schemes are {', '.join(_SCHEMES)}")
    transport = "ipc" if found["ipc"] else "tcp"
    places = _expand(found["place"])
    if transport == "tcp" and not all(map(_has_port, places)):
        raise OptionError(f"cannot receive from {url!r}: expected {found['scheme']}://HOST:PORT")
    return [Endpoint(*_SCHEMES[found["scheme"]], f"{transport}://{place}") for place in places]


def receive(urls: Sequence[str], timeout: float) -> Generator[Batch, None, None]:
    """Yields the batches as they arrive. All URLs share one socket, of the first one's type.

    Raises SourceError at a malformed message, and after `timeout` seconds of silence.
    """
    places = [endpoint for url in urls for endpoint in endpoints(url)]
    where = ", ".join(urls)
    try:
        import zmq
    except ImportError:
        raise SourceError("a stream needs pyzmq: pip install 'layoutopt[stream]'") from None
    with zmq.Context() as context, context.socket(getattr(zmq, places[0].socket_type)) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.RCVHWM, _QUEUED_MESSAGES)
        if places[0].socket_type == "SUB":
            socket.setsockopt(zmq.SUBSCRIBE, b"")
        for place in places:
            try:
                (socket.bind if place.binds else socket.connect)(place.address)
            except zmq.ZMQError as error:
                cause = zmq.strerror(error.errno or 0)
                raise SourceError(f"cannot listen on {place.address}: {cause}") from None
        for number in itertools.count(1):
            if not socket.poll(round(min(timeout * 1000, _LONGEST_POLL_MS))):
                raise SourceError(f"timed out: no message from {where} in {timeout:g} s")
            try:
                batch = decode(socket.recv_multipart())
            except SourceError as error:
                raise SourceError(f"message {number} from {where} is malformed: {error}") from None
            yield batch


def _has_port(place: str) -> bool:
    found = re.fullmatch(r".+:([0-9]{1,5})", place)
    return found is not None and 0 < int(found[1]) < 1 << 16


def _expand(text: str) -> list[str]:
    """Every spelling of `text`, with ``{0..3}`` and ``{a,b}`` expanded as a shell does."""
    spellings, position = [""], 0
    for found in _BRACES.finditer(text):
        if found["list"] is not None:
            choices = found["list"].split(",")
        else:
            first, last = sorted([int(found["first"]), int(found["last"])])
            width = len(found["first"]) if found["first"].startswith("0") else 0
            choices = [str(n).zfill(width) for n in range(first, last + 1)[: _MAX_URLS + 1]]
        if len(spellings) * len(choices) > _MAX_URLS:
            raise OptionError(f"{text!r} expands to more than {_MAX_URLS} addresses")
        between, position = text[position : found.start()], found.end()
        spellings = [start + between + choice for start in spellings for choice in choices]
    return [start + text[position:] for start in spellings]
