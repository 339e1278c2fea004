"""OpenCV on one channel: filter2D, and matchTemplate for the filter gradient."""

import cv2
import numpy as np

from benchmarks.contenders.base import Builder, Kernel, Settings, at_least_2d
from benchmarks.contenders.filtering import as_correlation, can_filter, filtering_kernel
from benchmarks.workloads import Pass, Problem


class Library:
    def __init__(self, settings: Settings) -> None:
        cv2.setNumThreads(settings.threads)

    def variants(self, problem: Problem) -> dict[str, Builder]:
        if not can_filter(problem) or problem.layer.rank > 2:
            return {}
        if problem.pass_ is not Pass.FILTER_GRADIENT:
            return {"filter2D": at_least_2d(_filter)}
        if problem.layer.dtype == "float32":
            return {"matchTemplate": at_least_2d(_match)}
        return {}


def _filter(problem: Problem, weights: np.ndarray) -> Kernel:
    weights, (row, column) = as_correlation(problem, weights)

    def run(image: np.ndarray, _: np.ndarray) -> np.ndarray:
        return cv2.filter2D(
            image, -1, weights, anchor=(column, row), borderType=cv2.BORDER_CONSTANT
        )

    return filtering_kernel(problem, run)


def _match(problem: Problem, _: np.ndarray) -> Kernel:
    (top, bottom), (left, right) = problem.layer.pads

    def run(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        padded = cv2.copyMakeBorder(x, top, bottom, left, right, cv2.BORDER_CONSTANT)
        return cv2.matchTemplate(padded, dy, cv2.TM_CCORR)

    return filtering_kernel(problem, run)
