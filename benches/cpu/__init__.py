"""Speed and memory on the CPU, against PyTorch."""
