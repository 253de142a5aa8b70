"""A stand-in GPU. Tensors really are on `cuda`, so the GPU's code runs, but CPU kernels compute them.

It proves where tensors are, and nothing of CUDA's kernels, cuDNN, graphs or NCCL.
"""
