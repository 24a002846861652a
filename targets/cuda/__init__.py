"""The CUDA target: CUDA C++, compiled by NVRTC for a card, or for the host to emulate one."""
