"""A PyTorch training framework that runs programs written for Lightning."""
