"""The process that holds a runtime's models. It is run as a script, and answers pickles."""

import os
import pickle
import random
import sys
import time
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

_LEAST_ROUNDS = 3


class Server:
    """Each method answers one kind of request. Models are known by their folders."""

    def __init__(self) -> None:
        self.models: dict[str, Any] = {}

    def start(self, name: str) -> str:
        module, _, member = name.partition(":")
        self.driver = getattr(import_module(module, "layoutopt.runtimes.drivers"), member)
        return str(self.driver.version)

    def load(self, folder: str, fields: dict[str, Any]) -> None:
        os.chdir(folder)
        model = self.driver(**fields)
        model.load()
        self.models[folder] = model

    def run(self, folders: list[str], feeds: dict[str, Any]) -> dict[str, Any]:
        model = self.models[folders[0]]
        if len(results := model.run(model.feeds | feeds)) != len(model.outputs):
            raise RuntimeError(f"it gave {len(results)} of the {len(model.outputs)} outputs")
        return dict(zip(model.outputs, results))

    def inspect(self, folders: list[str]) -> Any:
        os.chdir(folders[0])
        return self.models[folders[0]].inspect()

    def times(self, folders: list[str], seconds: float) -> list[list[float]]:
        models = [self.models[folder] for folder in folders]
        # Other work on the machine disturbs CPU time less, but only one thread can be timed by it.
        is_serial = models[0].threads == 1 and not models[0].provider
        clock = time.process_time if is_serial and os.name == "posix" else time.perf_counter
        for model in 2 * models:  # a runtime plans its memory in its first runs
            model.run(model.feeds)
        times: list[list[float]] = [[] for _ in models]
        end = clock() + seconds
        while len(times[0]) < _LEAST_ROUNDS or clock() < end:
            for index in random.sample(range(len(models)), len(models)):
                start = clock()
                models[index].run(models[index].feeds)
                times[index].append(1000 * (clock() - start))
        return times


def main() -> None:
    # Only the package itself is made importable: its folder may hold clashing versions of others.
    spec = spec_from_file_location("layoutopt", Path(__file__).parents[1] / "__init__.py")
    assert spec is not None
    sys.modules["layoutopt"] = module_from_spec(spec)
    from layoutopt.runtimes.drivers import send

    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever the runtime prints goes to the log, and not among the answers
    server = Server()
    while requests.peek(1):
        closed, method, arguments = pickle.load(requests)
        for folder in closed:
            server.models.pop(folder, None)
        os.ftruncate(2, 0)
        try:
            result, problem = getattr(server, method)(*arguments), None
        except Exception as error:  # no runtime has a base class for its errors
            result, problem = None, str(error) or type(error).__name__
        send((result, problem), answers)


if __name__ == "__main__":
    main()
