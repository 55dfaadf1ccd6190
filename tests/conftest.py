import pytest


@pytest.fixture(autouse=True, scope="session")
def check_invariants_between_stages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layoutopt.ir.invariants.enabled", True)
        yield
