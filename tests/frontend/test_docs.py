import doctest
from pathlib import Path

import pytest

import tfconv as tc
from tests.processes import run_python

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "page",
    ["guide.md", "networks.md", "layers.md", "training.md", "lstm.md", "arrayfire.md", "scipy.md"],
)
def test_the_examples_run(monkeypatch, session, page):
    monkeypatch.setattr("tfconv.session._default_session", lambda: session)
    monkeypatch.setattr(tc.Session.__init__, "__defaults__", ("numpy", None, "auto"))
    outcome = doctest.testfile(str(DOCS / page), module_relative=False)
    assert outcome.attempted
    assert not outcome.failed


@pytest.mark.parametrize("name", [name for name in tc.__all__ if not name.endswith("_")])
def test_the_reference_lists_every_public_name(name):
    pages = [(DOCS / page).read_text(encoding="utf-8") for page in ("reference.md", "ops.md")]
    assert any(f"`{name}" in page for page in pages)


def test_the_example_of_a_new_op_runs():
    """In a process of its own, as other tests walk all the ops."""
    assert "Test passed" in run_python("-m", "doctest", "-v", DOCS / "architecture.md")
