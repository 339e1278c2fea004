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
    "direct": {"engine": "cpu", "algorithm": "direct"},
    "auto": {"engine": "cpu", "algorithm": "auto"},
}


def pytest_addoption(parser):
    parser.addoption(
        "--cuda",
        choices=["real", "emulated"],
        help="run the shared engine tests and those in tests/cuda on such a GPU, and no others",
    )


def pytest_configure(config):
    if config.option.cuda:
        SESSION_OPTIONS["direct"]["engine"] = SESSION_OPTIONS["auto"]["engine"] = "cuda"
    if config.option.cuda == "emulated":
        from tests.cuda.emulator import Emulator
        from tfconv.engines.cuda import gpu

        emulator = Emulator()
        gpu.current = lambda: emulator


def pytest_collection_modifyitems(config, items):
    """Triton and TensorFlow cannot share a process, so the GPU's tests have a run of their own."""

    def is_selected(item):
        if not (kind := config.option.cuda):
            return not item.get_closest_marker("cuda")
        unfit = ["peer", "host", *["large"] * (kind == "emulated")]
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        # The interpreter is slow, so it tries "direct" only in the tests that are about that.
        takes_direct = kind == "real" or "direct" in item.originalname
        is_shared = parameters.get("session_options") in ("auto", *["direct"] * takes_direct)
        is_wanted = is_shared or item.get_closest_marker("cuda")
        return is_wanted and not any(map(item.get_closest_marker, unfit))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    of_whole_run = own if worker_id == "master" else own.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFCONV_CACHE_DIR", str(of_whole_run / "kernels"))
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
