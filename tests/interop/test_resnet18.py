"""The pretrained ResNet-18 of the example. These tests download its weights."""

from collections import OrderedDict

import numpy as np
import pytest
from PIL import Image
from skimage import data

import tfconv as tc
from examples import resnet18 as example
from tests.processes import REPOSITORY, run_python

SCRIPT = REPOSITORY / "examples" / "resnet18.py"


def pytorch_logits(batch, weights):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
            self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (y + self.downsample(x)).relu()

    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"relu": nn.ReLU(), "pool": nn.MaxPool2d(3, 2, 1)}
    for stage, width in enumerate((64, 128, 256, 512), start=1):
        layers[f"layer{stage}"] = nn.Sequential(
            Block(max(width // 2, 64), width), Block(width, width)
        )
    layers |= {"mean": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    network = nn.Sequential(OrderedDict(layers))
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return network.eval()(torch.tensor(batch).permute(0, 3, 1, 2)).detach().numpy()


@pytest.mark.peer
def test_the_logits_are_pytorchs():
    pytest.importorskip("torch")
    photographs = data.chelsea(), data.coffee(), data.astronaut()
    batch = np.concatenate([example.prepare(Image.fromarray(each)) for each in photographs])
    weights, images = example.fetch_weights(), tc.placeholder("float32", [None, None, None, 3])
    logits = tc.evaluate(example.resnet18(images, weights)["logits"], {images: batch})
    expected = pytorch_logits(batch, weights)
    assert np.abs(logits - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.slow
def test_the_example_sees_a_cat_without_pytorch():
    code = "import runpy, sys; sys.modules['torch'] = None; "
    code += "runpy.run_path(sys.argv.pop(), {}, '__main__')"
    *_, best, _, _, _, _ = run_python("-c", code, SCRIPT).splitlines()
    assert "cat" in best


def test_the_example_explains_a_missing_picture(tmp_path):
    assert "absent.png" in run_python(SCRIPT, "absent.png", cwd=tmp_path, status=2)
