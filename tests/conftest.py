import pytest
from hypothesis import HealthCheck, settings

import tfconv as tc
from tests.harness import Checker

# A session is meant to serve many examples, and an example may have to compile its kernels.
settings.register_profile(
    "repeatable",
    max_examples=10,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
# For hunting: pytest --hypothesis-profile=thorough
settings.register_profile(
    "thorough", settings.get_profile("repeatable"), max_examples=300, derandomize=False
)
settings.load_profile("repeatable")

SESSION_OPTIONS = {
    "numpy": {"engine": "numpy", "algorithm": "direct"},
    "cpu-direct": {"engine": "cpu", "algorithm": "direct"},
    "cpu-auto": {"engine": "cpu", "algorithm": "auto"},
}


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFCONV_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(params=SESSION_OPTIONS)
def session_options(request):
    """Each engine and algorithm in turn. Parametrise it indirectly to pick some."""
    return SESSION_OPTIONS[request.param]


@pytest.fixture
def session(session_options):
    with tc.Session(**session_options) as session:
        yield session


@pytest.fixture
def checker(session, session_options):
    return Checker(session, session_options["algorithm"])
