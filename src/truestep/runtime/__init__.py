"""Where tensors run: device, precision, random state and signals."""
