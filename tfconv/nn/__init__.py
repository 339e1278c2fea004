"""Layers: functions on tensors that own their variables."""

from tfconv.nn.basic import BatchNorm, Dense, Dropout, Sequential, flatten
from tfconv.nn.convolution import Convolution, ConvolutionGradients
from tfconv.nn.gates import join_gates, split_gates
from tfconv.nn.layer import Layer
from tfconv.nn.quantization import Quantized
from tfconv.nn.recurrent import LSTM
from tfconv.nn.saving import load, save

__all__ = [
    "LSTM",
    "BatchNorm",
    "Convolution",
    "ConvolutionGradients",
    "Dense",
    "Dropout",
    "Layer",
    "Quantized",
    "Sequential",
    "flatten",
    "join_gates",
    "load",
    "save",
    "split_gates",
]
