"""ncnn in true float32, with a constant filter, one image at a time."""

import functools
import tempfile
from pathlib import Path

import ncnn
import numpy as np

from benchmarks.contenders.base import (
    Builder,
    Kernel,
    Settings,
    arrange,
    at_least_2d,
    outputs_first,
    restore,
)
from benchmarks.workloads import Pass, Problem

REDUCED_PRECISION = (
    "fp16_packed",
    "fp16_storage",
    "fp16_arithmetic",
    "bf16_packed",
    "bf16_storage",
)
# ncnn numbers a parameter's width n, its height n + 10 and its depth n + 20.
TAPS, DILATION, STRIDE, PAD_BEFORE = 1, 2, 3, 4
PAD_AFTER, OUTPUT_PAD = (15, 16, 17), (18, 19, 20)
OUTPUTS, WEIGHT_COUNT, GROUPS = 0, 6, 7
FLOAT32_TAG = bytes(4)


class Library:
    def __init__(self, settings: Settings) -> None:
        self._threads = settings.threads
        # Pools of our own spare ncnn the copy that detaches a result from a network's pool.
        self._blobs, self._workspace = ncnn.PoolAllocator(), ncnn.PoolAllocator()

    def variants(self, problem: Problem) -> dict[str, Builder]:
        layer = problem.layer
        if problem.pass_ is Pass.FILTER_GRADIENT or layer.dtype != "float32":
            return {}
        choices = {"channels first": False}
        if not layer.channels_first and max(layer.in_channels, layer.out_channels) > 1:
            choices["packed channels"] = True
        return {
            name: at_least_2d(functools.partial(self._build, packed=packed))
            for name, packed in choices.items()
        }

    def _build(self, problem: Problem, weights: np.ndarray, packed: bool) -> Kernel:
        """With `packed`, data comes and goes in the blocked layout used between ncnn's layers."""
        net = self._load(problem, weights)

        def load(first: np.ndarray, _: np.ndarray) -> tuple[ncnn.Mat, ...]:
            images = arrange(first, channels_first=True)
            mats = [ncnn.Mat(image).clone() for image in images]
            width = _pack_width(images.shape[1]) if packed else 1
            return tuple(ncnn.convert_packing(mat, width, net.opt) for mat in mats)

        def run(*images: ncnn.Mat) -> list[ncnn.Mat]:
            results = []
            for image in images:
                extractor, result = net.create_extractor(), ncnn.Mat()
                extractor.input("operand", image)
                if extractor.extract("result", result, int(packed)):
                    raise RuntimeError("ncnn could not run the layer")
                results.append(result)
            return results

        def unload(results: list[ncnn.Mat]) -> np.ndarray:
            images = [np.array(ncnn.convert_packing(mat, 1, net.opt)) for mat in results]
            return restore(np.stack(images), channels_first=True)

        return Kernel(load, run, unload)

    def _load(self, problem: Problem, weights: np.ndarray) -> ncnn.Net:
        net = ncnn.Net()
        net.opt.num_threads = self._threads
        net.opt.use_vulkan_compute = False
        net.opt.blob_allocator, net.opt.workspace_allocator = self._blobs, self._workspace
        for option in REDUCED_PRECISION:
            setattr(net.opt, f"use_{option}", False)
        weights = outputs_first(weights)
        if problem.pass_ is Pass.INPUT_GRADIENT:
            weights = weights.reshape(problem.layer.groups, -1, *weights.shape[1:]).swapaxes(1, 2)
        with tempfile.TemporaryDirectory() as folder:
            description, model = Path(folder, "net.param"), Path(folder, "net.bin")
            description.write_text(_describe(problem, weights.size))
            model.write_bytes(FLOAT32_TAG + weights.tobytes())
            if net.load_param(str(description)) or net.load_model(str(model)):
                raise RuntimeError("ncnn could not load the layer")
        return net


def _pack_width(channels: int) -> int:
    """The block of channels that ncnn's own layers would hand over on this processor."""
    has_avx512 = "avx512f" in _processor_flags()
    widest = 16 if has_avx512 else 8 if ncnn.cpu_support_x86_avx() else 4
    return next(width for width in (16, 8, 4, 1) if width <= widest and channels % width == 0)


@functools.cache
def _processor_flags() -> str:
    return Path("/proc/cpuinfo").read_text()


def _describe(problem: Problem, weight_count: int) -> str:
    layer = problem.layer
    transposed = problem.pass_ is Pass.INPUT_GRADIENT
    kind = "Deconvolution" if transposed else "Convolution"
    parameters = {OUTPUTS: problem.shapes[2][-1], WEIGHT_COUNT: weight_count}
    if layer.groups > 1:
        kind += "DepthWise"
        parameters[GROUPS] = layer.groups
    if layer.rank == 3:
        kind += "3D"
    for index, axis in enumerate(reversed(range(layer.rank))):
        parameters |= {
            TAPS + 10 * index: layer.taps[axis],
            DILATION + 10 * index: layer.dilations[axis],
            STRIDE + 10 * index: layer.strides[axis],
            PAD_BEFORE + 10 * index: layer.pads_before[axis],
            PAD_AFTER[index]: layer.pads_after[axis],
        }
        if transposed:
            parameters[OUTPUT_PAD[index]] = layer.remainders[axis]
    listed = " ".join(f"{key}={value}" for key, value in parameters.items())
    return f"7767517\n2 2\nInput input 0 1 operand\n{kind} layer 1 1 operand result {listed}\n"
