"""Multi-tensor Triton kernels."""
