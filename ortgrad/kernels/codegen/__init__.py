"""Code generation: the kernel language, its library of functions, and compilation by LLVM."""
