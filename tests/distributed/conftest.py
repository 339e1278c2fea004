import contextlib

import pytest
from dask.distributed import Client, LocalCluster


@pytest.fixture(scope="package")
def client(tmp_path_factory):
    """Two worker processes on loopback. It is not Dask's default: pass it as `scheduler=`."""
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # The scheduler serves HTTP even without a dashboard, by default on a fixed port.
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=str(tmp_path_factory.mktemp("workers")),
    )
    # Entering a client would make it the default.
    with cluster, contextlib.closing(Client(cluster, set_as_default=False)) as client:
        yield client
