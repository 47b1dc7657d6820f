"""Tiller's public Python API, for scripts and reward files. Importing it does not load MLX."""

from engine.rewards.built_in import cer_reward, exact_match_reward, final_number_reward

__all__ = ["cer_reward", "exact_match_reward", "final_number_reward"]
