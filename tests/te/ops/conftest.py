import pytest

from tests.te.ops.common import Case


@pytest.fixture
def cases(request):
    """Random cases with a seed each. All are evaluated, and some compiled in random formats too."""

    def make(count, compiled=3):
        count, every = count * request.config.getoption("--sweep"), max(count // compiled, 1)
        return [Case([*request.node.name.encode(), n], not n % every) for n in range(count)]

    return make
