"""Triton kernels, each with the plain torch twin that CPU runs take."""
