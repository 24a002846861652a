import pytest


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
