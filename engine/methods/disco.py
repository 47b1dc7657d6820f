"""Disco103 (Oh et al. 2025): a discovered update rule trains an agent. `[[rewards]]` replace the environment's."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from engine.core.declaration import Change, setting
from engine.methods.base import EXPERIMENT_TRAIN_KEYS, Method, Needs

RANDOM_RULE = "random"
USUAL_EPISODE_LIMIT = 500


def _size(default: int, label: str, label_zh: str, help: str) -> Any:
    return setting(default, label, label_zh, help, change=Change.NEW_RUN, ge=1, le=4096)


class Disco(Method):
    needs = Needs(model=False, rewards=True)
    trainer = "engine.experiments.disco.trainer:DiscoTrainer"
    writes = False
    reward_input = "transitions"
    layout = "episodes"
    curves = (
        *("episode_return", "loss", "evaluated_return", "entropy", "value", "step_reward", "grad_norm"),
        *("policy_loss", "value_loss", "y_loss", "z_loss", "next_policy_loss"),
    )
    train_keys = (*EXPERIMENT_TRAIN_KEYS, "lr_schedule", "warmup_steps", "eval_temperature")
    train_defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": 3e-4,
        "steps": 1000,
        "eval_every": 100,
        "checkpoint_every": 100,
    }
    best_metric = ("episode_return", 1)
    export_file = "agent.npz"

    name: Literal["disco"]
    environment: str = setting(
        "CartPole-v1",
        "Environment",
        "环境",
        "A Gymnasium id, with discrete actions. `package:Id` imports the package first.",
        change=Change.NEW_RUN,
        min_length=1,
    )
    environment_options: dict[str, Any] | None = setting(
        None,
        "Environment options",
        "环境参数",
        "Passed to the environment: `{ is_slippery = false }`.",
        change=Change.NEW_RUN,
    )
    max_episode_steps: int | None = setting(
        None,
        "Episode limit",
        "回合步数上限",
        f"Unset, the environment's own, or {USUAL_EPISODE_LIMIT} if it has none.",
        change=Change.NEW_RUN,
        ge=1,
    )
    weights: str | None = setting(
        None,
        "Rule weights",
        "规则权重",
        "The path of `disco_103.npz`, or `random` as a control. Unset, `TILLER_DISCO_WEIGHTS` or a download.",
        min_length=1,
    )
    num_environments: int = setting(
        4, "Environments", "并行环境数", "Played side by side.", change=Change.FORK, ge=1, le=1024
    )
    rollout_length: int = setting(
        32, "Steps per update", "每次更新的步数", "Taken in each environment between updates.", ge=2, le=4096
    )
    replay_batch: int = setting(
        0, "Replayed", "回放条数", "Earlier trajectories added to each update. 0 is no replay.", ge=0
    )
    replay_size: int = setting(256, "Replay size", "回放容量", "The latest trajectories kept to draw from.", ge=1)
    bootstrap_time_limit: bool = setting(
        False, "Bootstrap at limit", "超时自举", "Value where a timed-out episode stood, instead of taking it as 0."
    )
    eval_episodes: int = setting(10, "Evaluation episodes", "评估回合数", "Played in each evaluation.", ge=1, le=1024)
    torso: list[Annotated[int, Field(ge=1, le=4096)]] = setting(
        [512, 512], "Torso", "主干网络", "The width of each layer of the agent.", change=Change.NEW_RUN, min_length=1
    )
    lstm_size: int = _size(128, "Action LSTM", "动作 LSTM", "Units of the LSTM that looks one action ahead.")
    head_size: int = _size(128, "Heads", "预测头", "The hidden width of each head that reads that LSTM.")

    @property
    def subject(self) -> str:
        return self.environment
