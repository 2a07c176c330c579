"""Matrix products: the micro-kernel, packing, epilogues and the skipping of rows."""
