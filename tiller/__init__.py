"""Tiller's public Python API, for scripts and reward files. Importing it does not load MLX."""

from engine.rewards.built_in import cer_reward, combined_ocr_reward, exact_match_reward, final_number_reward
from engine.rewards.ocr_metrics import compute_ocr_metrics

__all__ = ["cer_reward", "combined_ocr_reward", "compute_ocr_metrics", "exact_match_reward", "final_number_reward"]
