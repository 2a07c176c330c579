"""Generated kernels: their language, their schedules, and the fusion that chooses them."""
