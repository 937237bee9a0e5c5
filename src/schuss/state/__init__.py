"""How state tensors are stored: their keys, formats, rounding noise, allocation and addresses."""
