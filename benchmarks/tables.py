"""The fixed workloads."""

from benchmarks.workloads import Layer, Pass, Problem, Sweep

TINY = Layer("tiny", 1, (8, 8), 4, 4, (3, 3))

LAYERS = (
    Layer("3x3-56", 8, (56, 56), 64, 64, (3, 3)),
    Layer("3x3-14", 8, (14, 14), 256, 256, (3, 3)),
    Layer("3x3-batch1", 1, (28, 28), 128, 128, (3, 3)),
    Layer("3x3-nchw", 8, (28, 28), 128, 128, (3, 3), channels_first=True),
    Layer("3x3-dilated", 4, (33, 33), 128, 128, (3, 3), dilation=2),
    Layer("5x5", 32, (28, 28), 32, 64, (5, 5)),
    Layer("5x5-thin", 32, (32, 32), 8, 8, (5, 5)),
    Layer("3x3-stride2", 8, (56, 56), 128, 128, (3, 3), stride=2),
    Layer("stem", 8, (224, 224), 3, 64, (7, 7), stride=2),
    Layer("1x1", 8, (28, 28), 128, 512, (1, 1)),
    Layer("grouped", 8, (56, 56), 128, 128, (3, 3), groups=32),
    Layer("depthwise3", 8, (56, 56), 144, 144, (3, 3), groups=144),
    Layer("depthwise7", 8, (56, 56), 96, 96, (7, 7), groups=96),
    Layer("3d", 1, (32, 32, 32), 32, 32, (3, 3, 3)),
    Layer("1d", 4, (4096,), 64, 64, (9,)),
    Layer("image15", 1, (512, 512), 1, 1, (15, 15)),
    Layer("volume7", 1, (64, 64, 64), 1, 1, (7, 7, 7)),
    Layer("float64", 8, (28, 28), 64, 64, (3, 3), dtype="float64"),
    Layer("float16", 4, (28, 28), 64, 64, (3, 3), dtype="float16"),
    TINY,
)

# Enough operations per byte, and per call, that neither memory nor waking a thread sets the time.
ARITHMETIC_BOUND = (
    "3x3-56",
    "3x3-14",
    "3x3-nchw",
    "3x3-dilated",
    "5x5",
    "3x3-stride2",
    "3d",
    "1d",
    "float64",
)

CLIFFS = (
    # 224 frames of 1,026 channels, overlapped and added into one signal.
    Problem(
        Layer("istft", 1, (223 * 256 + 1024,), 1, 1026, (1024,), stride=256, padded=False),
        Pass.INPUT_GRADIENT,
        constant_filter=True,
    ),
    Problem(Layer("room", 1, (480_000,), 1, 1, (96_000,))),
    Problem(Layer("image65", 1, (1024, 1024), 1, 1, (65, 65))),
    Problem(Layer("image200", 1, (1024, 1024), 1, 1, (200, 200))),
    Problem(Layer("image300-float64", 1, (300, 300), 1, 1, (300, 300), dtype="float64")),
    Problem(Layer("volume25", 1, (134, 284, 284), 1, 1, (25, 25, 25))),
    Problem(Layer("depthwise-3d", 2, (16, 56, 56), 64, 64, (3, 3, 3), groups=64)),
    Problem(Layer("depthwise-dilated-1d", 32, (1024,), 256, 256, (5,), dilation=16, groups=256)),
    Problem(Layer("short-filter", 1, (232_523,), 1, 1, (5,), dtype="float64")),
    Problem(Layer("image3", 1, (2048, 2048), 1, 1, (3, 3))),
    Problem(Layer("new-length", 1, (5000,), 64, 64, (5,)), sweep=Sweep(calls=1500, shortest=256)),
)
