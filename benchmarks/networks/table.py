"""The rows of the network benchmark."""

import attrs


@attrs.frozen
class Network:
    label: str
    # A key of `models.ARCHITECTURES`.
    architecture: str
    # Channels first, as ONNX has it.
    input_shape: tuple[int, ...]
    normalised: bool = False

    def __str__(self) -> str:
        return self.label


RESNET_50 = Network("resnet50", "resnet50", (8, 3, 224, 224))
NETWORKS = (
    Network("resnet18-batch1", "resnet18", (1, 3, 224, 224)),
    Network("resnet18", "resnet18", (8, 3, 224, 224)),
    RESNET_50,
    Network("mobilenetv2", "mobilenetv2", (8, 3, 224, 224)),
    Network("unet", "unet", (1, 1, 256, 256)),
    Network("unet3d", "unet3d", (1, 1, 48, 48, 48)),
)
TRAINING = (*NETWORKS, Network("resnet18-batchnorm", "resnet18", (8, 3, 224, 224), normalised=True))
# Loads a library's own code before its memory is measured.
WARM_UP = Network("warm-up", "tiny", (1, 1, 16, 16))
