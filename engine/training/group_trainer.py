"""The trainer of `grpo`, `gspo`, `dapo` and `dr_grpo`."""

from itertools import islice
from pathlib import Path

import mlx.core as mx

from engine.data.examples import load_dataset
from engine.data.feed import Feed
from engine.errors import InputError, RewardError
from engine.events import GroupsUpdated, Notice, Progress
from engine.models.choice import load_policy
from engine.models.export import export_policy
from engine.records import Figures, Group, StepResult
from engine.rewards.scorer import Scorer
from engine.settings import Settings
from engine.trainer import Control, State
from engine.training.figures import pass_at_1, rollout_figures, tied_fraction, transcription_figures
from engine.training.generation import Task, generate, prepare_task
from engine.training.optimizer import Optimizer, learning_rate
from engine.training.update import learn

_SMALLER_IMAGES = ", or give images fewer tokens with data.max_pixels or data.image_splitting = false"


class GroupTrainer:
    def __init__(self, settings: Settings, control: Control) -> None:
        self._settings, self._steps_done = settings, 0
        self._scorer = Scorer(settings)
        try:
            # Whatever is quick to check comes before the model, which may be a long download.
            control.emit(Progress("reading the data"))
            self._dataset = load_dataset(settings.data, control)
            self._feed = Feed(self._dataset, settings.seed, settings.curriculum)
            self._check_answers(settings)
            self._load_rewards(control)
            self.policy = load_policy(settings, control, self._dataset.has_images)
        except BaseException:
            self.close()
            raise
        self._optimizer = Optimizer(self.policy)

    def step(self, control: Control) -> StepResult:
        settings, method, step = self._settings, self._settings.method, self._steps_done + 1
        control.emit(Progress("sampling"))
        tasks, skipped = self._draw_tasks(step, control)
        written = generate(
            self.policy,
            tasks,
            control,
            step=step,
            copies=method.num_generations,
            temperature=method.temperature,
            limit=method.max_completion_length,
            streamed=True,
        )
        control.emit(GroupsUpdated(written.groups))
        control.emit(Progress("scoring"))
        groups = self._scorer.score(written.groups, control)
        control.emit(GroupsUpdated(groups))
        prompts = [task.prompt.token_ids for task in tasks]
        metrics = learn(self.policy, self._optimizer, settings, prompts, groups, control)
        for group in groups:
            if group.bucket:
                self._feed.bandit.observe(group.bucket, self._scorer.mean_success(group))
        self._steps_done = step
        metrics |= rollout_figures(groups) | {
            "entropy": written.entropy,
            "tied_fraction": tied_fraction(groups),
            "learning_rate": learning_rate(settings.train, step),
            "skipped_rows": skipped,
            "buckets": self._feed.bucket_figures(),
        }
        return StepResult(metrics, groups)

    def evaluate(self, control: Control) -> Figures | None:
        settings, train, held_out = self._settings, self._settings.train, self._dataset.held_out
        # The keys leave out the step, so evaluations differ by the policy and not by luck.
        prepared = (
            prepare_task(self.policy, held_out.examples, index, (settings.seed, "evaluation", index))
            for index in held_out.indices
        )
        tasks = filter(None, prepared)  # A batch at a time, since each holds its pixels.
        temperature = settings.method.temperature if train.eval_temperature is None else train.eval_temperature
        at_once = max(1, train.batch_size * settings.method.num_generations // train.eval_samples)
        groups: list[Group] = []
        while batch := list(islice(tasks, at_once)):
            control.emit(Progress("evaluating", len(groups), len(held_out.indices)))
            written = generate(
                self.policy,
                batch,
                control,
                step=self._steps_done,
                copies=train.eval_samples,
                temperature=temperature,
                limit=settings.method.max_completion_length,
                streamed=False,
            )
            groups += self._scorer.score(written.groups, control)
        if not groups:
            return None
        return rollout_figures(groups) | {
            **transcription_figures(groups, settings.rewards, self._dataset.has_images),
            "pass_at_1": pass_at_1(groups, self._dataset.bucket_order, self._scorer.success),
            "rows": len(groups),
            "skipped_rows": len(held_out.indices) - len(groups),
        }

    def state(self) -> State:
        values = {"step": self._steps_done, "feed": self._feed.state(), "with_images": self._dataset.has_images}
        return State(self._optimizer.state(), values)

    def restore(self, state: State) -> None:
        self._optimizer.restore(state.arrays)
        self._feed.restore(state.values["feed"])
        self._steps_done = state.values["step"]

    def configure(self, settings: Settings) -> None:
        self._check_answers(settings)
        self._feed.configure(settings.curriculum)
        self._scorer.configure(settings)
        self.policy.configure(settings)
        self._settings = settings

    def export(self, folder: Path) -> Figures:
        return export_policy(self.policy, folder)

    def close(self) -> None:
        self._scorer.close()
        mx.clear_cache()

    def _draw_tasks(self, step: int, control: Control) -> tuple[list[Task], int]:
        """The step's tasks, and how many rows were passed over for their length."""
        settings, examples = self._settings, self._dataset.train.examples
        tasks: list[Task] = []
        skipped = 0
        for group in range(settings.train.batch_size):
            for index in self._feed.candidates(step, group):
                if task := prepare_task(self.policy, examples, index, (settings.seed, "sample", step, group)):
                    tasks.append(task)
                    break
                skipped += 1
            else:
                otherwise = _SMALLER_IMAGES if examples.has_images else ""
                raise InputError(
                    f"data.max_prompt_length: no prompt to draw from in {settings.data.source} fits in "
                    f"{settings.data.max_prompt_length} tokens. Raise it{otherwise}."
                )
        if skipped:
            control.emit(Notice("Rows longer than data.max_prompt_length are skipped, and counted in skipped_rows."))
        return tasks, skipped

    def _load_rewards(self, control: Control) -> None:
        try:
            self._scorer.load(control)
        except RewardError as error:
            raise InputError(str(error)) from error

    def _check_answers(self, settings: Settings) -> None:
        comparing = [reward.name for reward in settings.rewards if reward.needs_answer]
        for examples in (self._dataset.train.examples, self._dataset.held_out.examples):
            if comparing and examples.first_without_answer is not None:
                raise InputError(
                    f"{settings.data.source}, row {examples.first_without_answer + 1}: there is no answer for the "
                    f"reward '{comparing[0]}' to compare with. The columns are {', '.join(examples.column_names)}. "
                    'Fill it in, or name its column under [data.columns]: answer = "…".'
                )
