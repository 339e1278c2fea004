"""Installed elsewhere, tfconv works with no compiler, and on its oldest dependencies."""

import sys
import tomllib

import pytest

from tests.processes import REPOSITORY, run_command

pytestmark = pytest.mark.slow

CONVOLVE = """
import importlib.resources, sys
import numpy as np
import tfconv as tc

assert tc.__file__.startswith(sys.prefix), tc.__file__
assert (importlib.resources.files(tc) / "py.typed").is_file()
y = tc.evaluate(tc.conv2D(np.ones((1, 8, 8, 4), "float32"), np.ones((3, 3, 4, 2), "float32")))
assert "llvmlite" in sys.modules, "the tuned engine did not run"
print(y.shape, np.unique(y))
"""


def built_wheel(folder):
    # By default `build` makes the wheel from the source archive, so this checks both.
    run_command(sys.executable, "-m", "build", "--outdir", folder, timeout=600)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(_):
    if not (REPOSITORY / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{REPOSITORY.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_copy_convolves_without_a_compiler(source, tmp_path):
    requirement = source(tmp_path / "dist")
    python = tmp_path / "venv" / "bin" / "python"
    run_command(sys.executable, "-m", "venv", tmp_path / "venv")
    run_command(python, "-I", "-m", "pip", "install", requirement, cwd=tmp_path, timeout=600)

    bare = {"PATH": str(python.parent), "TFCONV_CACHE_DIR": str(tmp_path / "kernels")}
    output = run_command(python, "-I", "-c", CONVOLVE, environment=bare, cwd=tmp_path)
    assert output.strip() == "(1, 6, 6, 2) [36.]"


BESIDE_NUMBA = """
import numba
from tests import fuzz

for seed in range(20):
    assert numba.njit(lambda n: n + seed)(1) == seed + 1
    fuzz.check(seed)
print(numba.np.numpy_support.numpy_version)
"""


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 2.0 has no wheels for it")
def test_the_oldest_dependencies_work_and_share_llvm_with_numba(tmp_path):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["bfloat16"]]
    oldest = [requirement.replace(">=", "==") for requirement in needed]
    python = tmp_path / "bin" / "python"
    run_command(sys.executable, "-m", "venv", tmp_path)
    run_command(
        python, "-m", "pip", "install", *oldest, "numba", "hypothesis", "pytest", timeout=600
    )
    assert run_command(python, "-c", BESIDE_NUMBA, timeout=600).strip() == "(2, 0)"
