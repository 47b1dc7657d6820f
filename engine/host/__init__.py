"""The machine and the libraries around a run: its device, BLAS, folders, the hub and secrets."""
