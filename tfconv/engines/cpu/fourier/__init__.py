"""Block FFT for long and large filters, on `numpy.fft`, in float64 whatever the data."""
