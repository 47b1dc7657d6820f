"""Training: settings, data, models, sampling, rewards, objectives and curricula. All synchronous."""

import os

from engine.host.blas import load_openblas

# MLX binds its BLAS symbols when it is imported, so this must come before every engine module.
load_openblas()
# Left to itself, MLX multiplies float32 in TF32 on M5 chips and recent NVIDIA cards, which keeps three digits.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# While the display is on, macOS ends GPU work that runs long (mlx#3267). Metal reads this as it starts.
os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
