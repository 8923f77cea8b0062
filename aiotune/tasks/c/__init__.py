"""`CKernel`: a C or C++ function, built into a shared library for each config."""
