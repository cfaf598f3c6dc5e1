"""A pretend CUDA device, on which kvpop's GPU code paths run without a GPU.

Its tensors say `cuda:0` and hold CPU data. It shows what code does to devices: which tensors it mixes, when it waits
for the GPU, and what other libraries do on seeing CUDA. It shows nothing about the Triton kernels, compilation, CUDA
graphs or speed.

`pytest tests/pretend_cuda` starts a process with the device, which runs every `check_*.py`. To give pytest other
arguments in that process, run `python -m tests.pretend_cuda tests/pretend_cuda/check_fit.py -k lora`.
"""
