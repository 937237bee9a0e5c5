"""The exponential moving average of weights and buffers, and evaluation mode."""
