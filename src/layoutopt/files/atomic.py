"""Writes a file under a temporary name, so that its real name only ever holds a whole file."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from layoutopt.errors import ModelError

_CAUSES = {
    errno.ENOSPC: "the disk is full (no space left on device)",
    errno.EDQUOT: "the disk quota is used up",
    errno.EROFS: "the folder is on a read-only file system",
    errno.EACCES: "permission denied; the folder is read-only",
}


class Staged:
    """A new file beside `target`, which is removed on exit unless it was published."""

    def __init__(self, target: Path, durable: bool = False) -> None:
        self.target, self.durable = target, durable
        self.path = scratch_name(target)

    def __enter__(self) -> Staged:
        self.file = self.path.open("xb")
        _lock(self.file)
        with suppress(OSError):  # there may be no old file, or no modes on this file system
            shutil.copymode(self.target, self.path)
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # a full disk fails again as the buffer is flushed
            self.file.close()
        self.path.unlink(missing_ok=True)

    def finish(self) -> None:
        """Flushes the file. A `durable` one, which replaces the only copy, is also synced."""
        self.file.flush()
        if self.durable:
            os.fsync(self.file.fileno())

    def publish(self, name: Path | None = None) -> None:
        self.finish()
        self.file.close()
        os.replace(self.path, name or self.target)


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Writes a file whole or not at all. Raises ModelError if it cannot."""
    with writing(path):
        check_writable(path)
        if is_stream(Path(path)):
            Path(path).write_bytes(data)
            return
        target = Path(os.path.realpath(path))
        remove_abandoned(target)
        with Staged(target) as staged:
            staged.file.write(data)
            staged.publish()


def check_writable(name: str | os.PathLike[str]) -> None:
    """Raises ModelError for a path that is sure to fail, so that no work is spent on it."""
    path = Path(name)
    with writing(name):
        if "\0" in str(path):
            cause = "the path holds a null character"
        elif path.is_dir() or os.fspath(name).endswith(("/", os.sep)):
            cause = "it is a folder; name a file"
        elif not path.parent.is_dir():
            cause = f"the folder {path.parent} does not exist"
        elif is_stream(path):
            return
        elif not os.access(path.parent, os.W_OK):
            cause = f"the folder {path.absolute().parent} is read-only"
        elif path.exists() and not path.is_symlink() and not os.access(path, os.W_OK):
            cause = "the file is read-only"
        else:
            return
    raise ModelError(f"cannot write {name}: {cause}")


@contextmanager
def writing(name: str | os.PathLike[str]) -> Iterator[None]:
    """Turns a failure of the system into a ModelError that names its cause."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = _CAUSES.get(error.errno or 0) or error.strerror or error
        raise ModelError(f"cannot write {name}: {cause}") from error


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor, which cannot be replaced."""
    if str(path.parent) in ("/dev/fd", "/proc/self/fd") or str(path) == "/dev/stdout":
        return True
    return path.exists() and not path.is_file()


def scratch_name(target: Path) -> Path:
    return target.with_name(f"{_scratch_prefix(target)}{os.urandom(4).hex()}.partial")


def remove_abandoned(target: Path) -> None:
    """Removes what a killed run left while writing `target`. A live run's files are locked."""
    prefix = _scratch_prefix(target)
    with suppress(OSError):
        for name in os.listdir(target.parent):
            if name.startswith(prefix) and name.endswith(".partial"):
                with target.with_name(name).open("rb") as file:
                    abandoned = _lock(file)
                if abandoned:
                    target.with_name(name).unlink()


def _scratch_prefix(target: Path) -> str:
    """Derives the prefix from a checksum, since the target's name may have the greatest length."""
    return f".layoutopt-{zlib.crc32(os.fsencode(target.name)):08x}-"


def _lock(file: BinaryIO) -> bool:
    if sys.platform == "win32":
        return True  # Windows itself refuses to remove a file that is open
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
