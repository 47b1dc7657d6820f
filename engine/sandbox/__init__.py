"""Runs model-written Python in eryx, which is CPython in WebAssembly, with no files, network or environment."""
