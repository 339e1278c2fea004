"""Errors of tfconv and PyTorch against float64, on the layer table at a small batch.

"L2" is the relative L2 error on normal data. "Bound" is the worst error on hard data as a share of
tolerance × (largest |input| in the output's window) × (sum of its channel's |weights|), so 1 or
less keeps tfconv's promise. PyTorch is held to the tolerance of algorithm="auto".
"""

from collections.abc import Iterator

import attrs
import numpy as np

from benchmarks import contenders, options, reference, tables
from benchmarks.contenders import PYTORCH, TFCONV
from benchmarks.contenders.base import Contender, Settings
from benchmarks.report import MISSING, Table, print_conditions
from benchmarks.workloads import Layer, Pass, Problem

LARGEST_BATCH = 2
SINGLE_TOLERANCES = {"auto": 1e-4, "direct": 1e-5}
DOUBLE_TOLERANCE = 1e-12

Operands = tuple[np.ndarray, np.ndarray]


@attrs.frozen
class Subject:
    title: str
    library: Contender
    algorithm: str

    def compute(self, problem: Problem, operands: Operands) -> np.ndarray:
        build = next(iter(self.library.variants(problem).values()))
        kernel = build(problem, operands[1])
        return kernel.unload(kernel.bind(*operands)()).astype(np.float64)

    def tolerance(self, dtype: str) -> float:
        return DOUBLE_TOLERANCE if dtype == "float64" else SINGLE_TOLERANCES[self.algorithm]


def hard_operands(problem: Problem) -> Iterator[Operands]:
    """Data that defeats long float32 sums, or algorithms that mix neighbouring windows."""
    rng = np.random.default_rng(1)
    data, weights = problem.random_operands()
    pixels = (*data.shape[:-1], 1)
    # As large as can be while the results stay finite.
    huge, decades = (100, 2) if data.dtype == np.float16 else (1e30, 6)
    # Bands along the last axis, of a width that no tile size divides.
    in_band = (np.arange(data.shape[-2]) % 23 < 11)[:, None]
    for hard in (
        np.where(rng.random(pixels) < 0.02, huge, data),
        np.where(rng.random(pixels) < 0.02, -min(huge, 9999), data),
        np.where(in_band, data, 0),
        np.where(in_band, data, data * 10.0**-decades),
        np.where(in_band, data, data / 12),
        data * 10.0 ** rng.uniform(-decades, 0, pixels),
    ):
        yield hard.astype(data.dtype), weights
    yield np.full_like(data, 0.1), np.full_like(weights, 0.7)


def local_scale(problem: Problem, data: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each result, its window's largest |input| times the sum of its channel's |weights|."""
    layer = problem.layer
    sums = np.abs(weights.astype(np.float64)).reshape(-1, *weights.shape[-2:]).sum(0)
    if problem.pass_ is Pass.FORWARD:
        spread, sums = _window_maxima, sums.sum(0)
    else:
        spread = _gradient_maxima
        sums = sums.reshape(len(sums), layer.groups, -1).sum(2).T.ravel()
    by_group = np.abs(data).reshape(*data.shape[:-1], layer.groups, -1).max(-1)
    maxima = np.stack([spread(layer, image) for image in by_group])
    return np.repeat(maxima, sums.size // layer.groups, axis=-1) * sums


def _window_maxima(layer: Layer, x: np.ndarray) -> np.ndarray:
    x, maxima = reference.pad(layer, x), np.zeros((*layer.positions, layer.groups))
    for _, cells in reference.windows(layer):
        np.maximum(maxima, x[cells], out=maxima)
    return maxima


def _gradient_maxima(layer: Layer, dy: np.ndarray) -> np.ndarray:
    maxima = reference.pad(layer, np.zeros((*layer.extents, layer.groups)))
    for _, cells in reference.windows(layer):
        np.maximum(maxima[cells], dy, out=maxima[cells])
    return reference.crop(layer, maxima)


def l2_errors(problem: Problem, subjects: list[Subject]) -> np.ndarray:
    operands = problem.random_operands()
    exact = reference.exact_result(problem, *operands)
    errors = [np.linalg.norm(subject.compute(problem, operands) - exact) for subject in subjects]
    return np.array(errors) / np.linalg.norm(exact)


def bound_shares(problem: Problem, subjects: list[Subject]) -> np.ndarray:
    dtype = problem.layer.dtype
    worst = np.zeros(len(subjects))
    for operands in hard_operands(problem):
        exact = reference.exact_result(problem, *operands)
        scale = local_scale(problem, *operands)
        rounding = _half_step(exact) if dtype == "float16" else 0
        for index, subject in enumerate(subjects):
            error = np.maximum(np.abs(subject.compute(problem, operands) - exact) - rounding, 0)
            with np.errstate(divide="ignore"):  # An all-zero window allows no error at all.
                shares = error[error != 0] / (subject.tolerance(dtype) * scale[error != 0])
            worst[index] = np.maximum(worst[index], shares.max(initial=0))
    return worst


def _half_step(exact: np.ndarray) -> np.ndarray:
    """The one rounding that half precision is allowed on top of the bound."""
    return np.spacing(np.abs(exact).astype(np.float16)).astype(np.float64) / 2


def main() -> None:
    parser = options.parser(__doc__)
    options.add_passes(parser)
    arguments = parser.parse_args()

    problems = options.problems(arguments, tables.LAYERS)
    settings = Settings(arguments.threads, arguments.engine)
    entries = [(algorithm, TFCONV, algorithm) for algorithm in SINGLE_TOLERANCES]
    if PYTORCH in contenders.installed_peers():
        entries.append(("PyTorch", PYTORCH, "auto"))
    subjects = [
        Subject(
            title, contenders.load(name, attrs.evolve(settings, algorithm=algorithm)), algorithm
        )
        for title, name, algorithm in entries
    ]
    print_conditions(settings, list(dict.fromkeys(name for _, name, _ in entries)))
    headings = [f"{measure} {subject.title}" for measure in ("L2", "Bound") for subject in subjects]
    table = Table("Row", "Pass", *headings)
    for problem in problems:
        layer = attrs.evolve(problem.layer, batch=min(problem.layer.batch, LARGEST_BATCH))
        small = attrs.evolve(problem, layer=layer)
        shares = [MISSING] * len(subjects)
        if problem.pass_ is not Pass.FILTER_GRADIENT:
            shares = [f"{share:.2g}" for share in bound_shares(small, subjects)]
        errors = [f"{error:.1e}" for error in l2_errors(small, subjects)]
        table.row(layer.name, problem.pass_.value, *errors, *shares)


if __name__ == "__main__":
    main()
