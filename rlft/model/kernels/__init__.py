"""The Triton kernels of a training pass. Import them late: Triton is only installed on Linux."""
