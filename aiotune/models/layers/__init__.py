"""What a template computes: an operator with its fused epilogue, on strided float32 arrays."""
