"""Classify a photograph with a pretrained ResNet-18, written in tfconv's ops.

The first run downloads the weights (timm/resnet18.a1_in1k, 47 MB) from Hugging Face, and ImageNet's
class names from the configuration of microsoft/resnet-50. The default photograph is Stefan van der
Walt's CC0 picture of a cat, which scikit-image ships. Install from a clone with:
pip install ".[examples]"
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from skimage import data

import tfconv as tc

MODEL, LABELLED_MODEL = "timm/resnet18.a1_in1k", "microsoft/resnet-50"
# How the model's own configuration prepares a picture.
SIDE, CROPPED_SHARE = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def fetch_weights() -> dict[str, np.ndarray]:
    """By PyTorch's names and in its layouts."""
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def fetch_class_names() -> list[str]:
    configuration = Path(hf_hub_download(LABELLED_MODEL, "config.json")).read_text("utf-8")
    names = json.loads(configuration)["id2label"]
    return [names[str(index)] for index in range(len(names))]


def resnet18(images: tc.Tensor, weights: Mapping[str, np.ndarray]) -> dict[str, tc.Tensor]:
    """The "logits" of [batch, height, width, 3] images, and each convolution's result by name."""
    tensors = {}

    def conv_norm(x: tc.Tensor, conv: str, norm: str, stride: int = 1) -> tc.Tensor:
        filter = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        tensors[conv] = tc.conv2D(x, filter, strides=stride, padding=len(filter) // 2, name=conv)
        mean, variance, offset, scale = (
            weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "bias", "weight")
        )
        return tc.batch_norm(tensors[conv], mean, variance, offset, scale, epsilon=1e-5)

    def block(x: tc.Tensor, name: str, stride: int) -> tc.Tensor:
        y = tc.relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return tc.relu(x + y)

    x = tc.relu(conv_norm(images, "conv1", "bn1", stride=2))
    x = tc.max_pool(x, 3, strides=2, padding=1)
    for stage, stride in enumerate((1, 2, 2, 2), start=1):
        x = block(x, f"layer{stage}.0", stride)
        x = block(x, f"layer{stage}.1", stride=1)
    features = tc.reduce_mean(x, axis=(1, 2))
    tensors["logits"] = features @ weights["fc.weight"].T + weights["fc.bias"]
    return tensors


def prepare(picture: Image.Image) -> np.ndarray:
    """Its central square, standardised, as [1, 224, 224, 3]."""
    outer = int(SIDE / CROPPED_SHARE)
    square = ImageOps.fit(picture.convert("RGB"), (outer, outer), Image.Resampling.BICUBIC)
    centre = slice((outer - SIDE) // 2, (outer + SIDE) // 2)
    pixels = np.asarray(square)[np.newaxis, centre, centre] / 255
    return ((pixels - MEAN) / DEVIATION).astype("float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="a photograph of your own")
    arguments = parser.parse_args()
    try:
        if arguments.picture:
            batch = prepare(ImageOps.exif_transpose(Image.open(arguments.picture)))
        else:
            batch = prepare(Image.fromarray(data.chelsea()))
        weights, names = fetch_weights(), fetch_class_names()
    except OSError as error:
        parser.error(str(error))

    images = tc.placeholder("float32", [None, None, None, 3], name="images")
    probabilities = tc.softmax(resnet18(images, weights)["logits"])
    [found] = tc.evaluate(probabilities, {images: batch})
    for index in np.argsort(-found)[:5]:
        print(f"{found[index]:6.1%}  {names[index]}")


if __name__ == "__main__":
    main()
