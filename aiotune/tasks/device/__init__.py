"""`OpenCLKernel` and `CudaKernel`. Only the modules named for an API import its library."""
