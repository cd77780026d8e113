"""Where and how work runs: devices, chunks of rows, CUDA graphs and processes."""
