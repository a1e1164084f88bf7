"""The CPU target: x86 and Arm kernels from the LLVM that TVM carries."""
