"""Run a program under PyTorch's profiler without changing it. `agent/` is what runs inside it."""
