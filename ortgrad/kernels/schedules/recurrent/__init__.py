"""LSTM, GRU and RNN layers, with the loop over time inside the kernel."""
