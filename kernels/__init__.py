"""CUDA source, compiled by NVRTC on first use."""
