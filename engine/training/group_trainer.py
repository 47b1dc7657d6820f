"""The trainer of `grpo`, `gspo`, `dapo` and `dr_grpo`."""

from engine.records import Figures, Group
from engine.trainer import Control
from engine.training.figures import tied_fraction
from engine.training.generation import Task
from engine.training.rewarded_trainer import RewardedTrainer
from engine.training.update import learn


class GroupTrainer(RewardedTrainer):
    def _learn(self, tasks: list[Task], groups: list[Group], control: Control) -> tuple[Figures, list[Group]]:
        prompts = [task.prompt.token_ids for task in tasks]
        metrics = learn(self.policy, self._optimizer, self._settings, prompts, groups, control)
        return metrics | {"tied_fraction": tied_fraction(groups)}, groups
