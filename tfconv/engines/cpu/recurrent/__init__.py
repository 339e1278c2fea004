"""The time loop of an LSTM and of its gradient."""
