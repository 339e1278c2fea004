import pytest

import tfconv as tc
from tests.frontend.doubles import RecordingEngine


@pytest.fixture
def session():
    with tc.Session(engine="numpy") as session:
        yield session


@pytest.fixture
def engine():
    return RecordingEngine()


@pytest.fixture
def recorded(engine, monkeypatch):
    """A session on the recording engine."""
    monkeypatch.setattr("tfconv.session.create_engine", lambda *settings: engine)
    return tc.Session()
