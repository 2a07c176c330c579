"""Generated kernels: code generation, the fuser that groups nodes into kernels, and schedules."""
