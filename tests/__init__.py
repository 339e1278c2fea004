import os

import pytest

# Read when NumPy loads. BLAS's workers slow the oracle's small products tenfold, and in child
# processes they would be counted as tfconv's.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

pytest.register_assert_rewrite("tests.harness")
