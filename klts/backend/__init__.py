"""What depends on the hardware: its configuration, the device mesh, kernels, memory and the compilation cache."""
