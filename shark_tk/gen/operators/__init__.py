"""Kernels as PyTorch operators. Internal, and imported only once PyTorch is in use."""
