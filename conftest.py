import os

# Each test process has a core. More BLAS threads than cores spend their time waiting on each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
