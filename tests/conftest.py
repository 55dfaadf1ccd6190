from pathlib import Path

import pytest

from layoutopt.runtimes.catalog import RUNTIMES


@pytest.fixture(autouse=True, scope="session")
def check_invariants_between_stages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layoutopt.ir.invariants.enabled", True)
        yield


@pytest.fixture
def fake_runtime(monkeypatch, tmp_path):
    """Adds the runtime "fake", whose faults are described in runtimes/fake_driver.py."""
    about = RUNTIMES["onnxruntime"]._replace(driver="fake_driver:Fake", converts=True)
    monkeypatch.setitem(RUNTIMES, "fake", about)
    monkeypatch.syspath_prepend(Path(__file__).with_name("runtimes"))
    monkeypatch.setenv("FAKE_PID", str(tmp_path / "pid"))
