import gc
import os

import pytest

# A process that has loaded the mock seems to have a GPU for good, so these tests have their own.
collect_ignore_glob = [] if "MOCK_GPU" in os.environ else ["*.py"]


@pytest.fixture(autouse=True)
def strict_driver():
    """A test fails if the driver has refused anything, or if a context is left current."""
    from tests.mock_gpu import controls

    usual = bytes(controls.settings)
    controls.launches()
    yield
    gc.collect()
    memoryview(controls.settings).cast("B")[:] = usual
    assert (controls.refusals(), controls.current_context()) == ([], None)
