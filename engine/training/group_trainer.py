"""The trainer of `grpo`, `gspo`, `dapo` and `dr_grpo`."""

from engine.core.control import Control
from engine.core.records import Group, Metrics
from engine.learners.groups import learn
from engine.methods.metrics import tied_fraction
from engine.training.collect import Task
from engine.training.rewarded_trainer import RewardedTrainer


class GroupTrainer(RewardedTrainer):
    def _learn(self, tasks: list[Task], groups: list[Group], control: Control) -> tuple[Metrics, list[Group]]:
        prompts = [task.prompt.token_ids for task in tasks]
        metrics = learn(self.policy, self._optimizer, self._settings, prompts, groups, control)
        return metrics | {"tied_fraction": tied_fraction(groups)}, groups
