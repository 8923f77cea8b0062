"""From kernels to a library: LLVM IR, objects and linking. TVM supplies LLVM."""
