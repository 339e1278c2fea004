"""Fresh interpreters, for tests that measure, fork or interrupt a whole process."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parent.parent

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc and fork")

_CALL_PICKLED = """
import pathlib, pickle, sys
exchange = pathlib.Path(sys.argv[1])
function, arguments = pickle.loads(exchange.read_bytes())
exchange.write_bytes(pickle.dumps(function(*arguments)))
"""


def run_command(*command, environment=None, cwd=REPOSITORY, timeout=120, status=0):
    """Run to the expected exit status and return the output. `environment` holds overrides."""
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=os.environ | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # The group, so that hung forks go too.
            raise
    assert process.returncode == status, f"exit status {process.returncode}:\n{output}"
    return output


def run_python(*arguments, environment=None, **options):
    """`run_command` for this interpreter, importing tfconv from the checkout."""
    defaults = {"PYTHONPATH": str(REPOSITORY)}
    command = (sys.executable, "-X", "faulthandler", *arguments)
    return run_command(*command, environment=defaults | (environment or {}), **options)


def call_in_fresh_process(function, *arguments, **options):
    """The result of a module-level function, called in a new interpreter."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pickle")
        exchange.write_bytes(pickle.dumps((function, arguments)))
        run_python("-c", _CALL_PICKLED, exchange, **options)
        return pickle.loads(exchange.read_bytes())


def run_example_in(page, number=0):
    """Runs one of a page's blocks of Python here, and gives its names."""
    text = (REPOSITORY / "docs" / page).read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[number], names := {})
    return names
