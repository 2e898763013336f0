"""The fast decoder for Llama-like models on CUDA: Triton kernels over a static cache, replayed as CUDA graphs."""
