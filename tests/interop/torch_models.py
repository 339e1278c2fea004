"""Small PyTorch networks that between them use the layers of common CNNs."""

import torch
from torch import nn
from torch.nn import functional


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 5, 2, 2, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        )
        self.block = nn.Sequential(
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 16, 1),
            nn.ReLU6(),
            nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16),
            nn.Hardswish(),
            nn.Conv2d(16, 8, (1, 3), padding="same", groups=2),
            nn.SiLU(),
        )
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(16, 5), nn.LogSoftmax(1))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.block(x) * self.excite(x)
        x = functional.gelu(self.mix(self.norm(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)
        batch, channels, height, width = x.shape
        x = x.reshape(batch, 2, channels // 2, height, width).transpose(1, 2)
        left, right = x.reshape(batch, channels, height, width).chunk(2, 1)
        x = functional.avg_pool2d(torch.cat([right, left], 1), 3, 2, 1, count_include_pad=False)
        pooled = torch.cat([x.mean((2, 3)), x.amax((2, 3), keepdim=True).flatten(1)], 1)
        return self.head(pooled.view(pooled.size(0), -1))


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1, padding_mode="reflect"),
            nn.InstanceNorm2d(8, affine=True),
            nn.LeakyReLU(0.2),
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="circular"),
            nn.GroupNorm(2, 8),
            nn.PReLU(8),
            nn.AvgPool2d(2, ceil_mode=True),
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1, groups=2),
            nn.ELU(),
            nn.Upsample(scale_factor=2),
            nn.Upsample(scale_factor=1.5, mode="bilinear", align_corners=True),
            nn.ReplicationPad2d((1, 0, 2, 1)),
            nn.Conv2d(8, 12, 3),
            nn.Mish(),
            nn.PixelShuffle(2),
        )

    def forward(self, x):
        y = functional.interpolate(self.up(self.down(x)), x.shape[2:], mode="bilinear")
        y = functional.pad(torch.tanh(y) + x, (1, 2, 0, 1), value=0.5)[:, :, 1:-1, ::2]
        return functional.normalize(y).clamp(min=-0.5).softmax(1)


class Signal(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv1d(3, 6, 4, 2, 3),
            nn.GELU("tanh"),
            nn.MaxPool1d(2),
            nn.ConvTranspose1d(6, 4, 5, 3, dilation=2),
            nn.Softplus(),
            nn.Upsample(scale_factor=2, mode="linear"),
        )


class Volume(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv3d(3, 4, (3, 2, 1), padding=1),
            nn.BatchNorm3d(4),
            nn.Sigmoid(),
            nn.MaxPool3d(2),
            nn.ConvTranspose3d(4, 2, 2, 2),
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
        )


def with_statistics(module):
    """In inference mode, with normalisations that are not the identity."""
    for name, values in module.state_dict().items():
        if values.ndim == 1 and "num_batches" not in name:
            values.uniform_(0.5, 1.5)
    return module.eval()
