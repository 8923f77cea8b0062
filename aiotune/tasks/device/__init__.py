"""OpenCL and CUDA. Only the modules named for one of them import its library."""
