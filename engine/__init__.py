"""Training: settings, data, models, sampling, rewards, objectives and curricula. All synchronous."""

from engine.blas import load_openblas

# MLX binds its BLAS symbols when it is imported, so this must come before every engine module.
load_openblas()
