"""Block FFT for long and large filters, in float64 whatever the data."""
