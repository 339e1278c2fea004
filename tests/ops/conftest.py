import pytest

from tests.conftest import SESSION_OPTIONS


@pytest.fixture(params=["numpy", "auto"])
def session_options(request):
    """The choice of algorithm only concerns convolutions, so each engine runs once."""
    return SESSION_OPTIONS[request.param]
