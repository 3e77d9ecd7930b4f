"""The keys of the `run` section."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from lavis_cl.config.roles import FREE, RECORDED, TRAINING
from lavis_cl.config.settings import BELOW_ONE, FRACTION, NOT_NEGATIVE, POSITIVE, REQUIRED, one_of, require

AUTO, LAST = "auto", "last"


def _batch_size(value: int | str) -> int | str:
    size = int(value) if str(value).isdecimal() else value
    if size != AUTO and not (isinstance(size, int) and size > 0):
        raise ValueError("above 0, or auto")
    return size


def _which_experts(value: object) -> object:
    if value not in (True, False, LAST):
        raise ValueError("true, false or last")
    return value


@dataclass(frozen=True)
class DeviceSettings:
    """What any use of a model needs."""

    seed: Annotated[int, RECORDED] = 0
    """Sets the adapters' initial weights, the order of samples, what is replayed or generated, and dropout."""
    device: Annotated[str, RECORDED, one_of("auto", "cpu", "cuda")] = "auto"
    """Where the model runs."""
    cpu_fallback: Annotated[bool, FREE] = False
    """Whether `auto` takes the CPU where a GPU is there but unusable."""
    precision: Annotated[str, RECORDED, one_of("auto", "fastest", "fp32", "bf16")] = "auto"
    """`auto` is bf16 on a GPU that has it, and else fp32. `fastest` is bf16 on a CPU that has it too. Adapters are
    always in fp32. There is no fp16, because Flan-T5 overflows in it."""
    num_workers: Annotated[int, FREE, NOT_NEGATIVE] = 0
    """How many processes read images for each rank."""
    batch_size_eval: Annotated[int | str, RECORDED, AfterValidator(_batch_size)] = 32
    """The most samples that a rank answers at once, or `auto`."""

    @property
    def batch_size_outside_runs(self) -> int:
        """For `ask` and LAVIS's own evaluation, which do not search for a size."""
        return self.batch_size_eval if isinstance(self.batch_size_eval, int) else 32


@dataclass(frozen=True)
class RunSettings(DeviceSettings):
    task: Annotated[str, RECORDED, one_of("continual_vqa")] = "continual_vqa"
    """The task's name in LAVIS's registry."""
    runner: Annotated[str, RECORDED, one_of("runner_continual")] = "runner_continual"
    """The runner's name in LAVIS's registry."""
    output_dir: Annotated[str, FREE] = REQUIRED
    """The run's folder."""
    continue_from: Annotated[str | None, FREE] = None
    """A run or checkpoint whose model learns this run's tasks in addition to its own."""
    if_learned: Annotated[str, RECORDED, one_of("refuse", "replace", "more")] = "refuse"
    """What this run's data is for tasks that `continue_from` has learned: an error, all their data, or more of it."""
    accept_edits: Annotated[bool, FREE] = False
    """Whether a stored run still counts after its code has changed. It then records both versions."""
    eval_split: Annotated[str, RECORDED, one_of("train", "val", "test")] = "test"
    """The split that is scored."""
    shuffled_control: Annotated[bool, RECORDED] = True
    """Whether the final model is also scored with the images shuffled among the questions."""
    score_experts: Annotated[bool | str, RECORDED, BeforeValidator(_which_experts)] = False
    """Whether every expert is also scored on every task. With `last`, only the last expert is."""
    score_future: Annotated[bool, RECORDED] = False
    """Whether the tasks that are not learned yet are scored too, after each task."""
    validate_steps: Annotated[int | None, TRAINING, POSITIVE] = None
    """The interval, in steps, at which the current task's validation questions are scored."""
    keep_best_step: Annotated[bool, TRAINING] = False
    """Whether a task ends with the model of its best validation score. With eval_split=val, the score is then too
    hopeful."""
    tensorboard: Annotated[bool, FREE] = False
    """Whether training curves are written for TensorBoard."""
    wandb: Annotated[str | None, FREE] = None
    """The name of a project at Weights & Biases, to send the curves to. A tracker that fails never stops a run."""
    feature_cache_gb: Annotated[float, FREE, NOT_NEGATIVE] = 100.0
    """The limit on cached image features, for each backbone, transform and precision. 0 turns the cache off."""

    checkpoint_minutes: Annotated[float, FREE, POSITIVE] = 15.0
    """How often a snapshot is saved within a task, for resuming."""
    checkpoint_steps: Annotated[int | None, FREE, POSITIVE] = None
    """The same in steps."""
    keep_checkpoints: Annotated[int | None, FREE, POSITIVE] = None
    """How many of the latest tasks' checkpoints stay on disk, by default all. Each holds all the experts so far."""

    target_rule: Annotated[str, TRAINING, one_of("most_frequent", "sampled_weighted")] = "most_frequent"
    """Which reference answer is trained on. `sampled_weighted` is VQACL's rule: an answer is drawn in proportion to its
    VQA score, which also weights its loss."""
    group_by_image: Annotated[bool, TRAINING] = False
    """Whether an image's questions follow each other in an epoch, so that a chat model reads it once for all."""
    max_epoch: Annotated[int, TRAINING, POSITIVE] = 3
    """The epochs of each task, or under `auto_length` the most, unless `min_steps` needs more."""
    task_epochs: Annotated[dict[str, int], TRAINING] = field(default_factory=dict)
    """Another number of epochs for particular tasks, as in `{Med: 3}`."""
    auto_length: Annotated[bool, TRAINING] = False
    """Whether each task's length is chosen on validation questions."""
    min_steps: Annotated[int, TRAINING, POSITIVE] = 150
    """The fewest steps of a task under `auto_length`."""
    task_steps: Annotated[dict[str, int], TRAINING] = field(default_factory=dict)
    """Under `auto_length`, the steps of the tasks whose length is given, as in `{medical: 300}`."""
    batch_size_train: Annotated[int | str, TRAINING, AfterValidator(_batch_size)] = 16
    """The most samples that a rank trains on at once, or `auto`."""
    accum_grad_iters: Annotated[int, RECORDED, POSITIVE] = 1
    """Batches per optimiser step, where `global_batch_size` is not set."""
    global_batch_size: Annotated[int | None, RECORDED, POSITIVE] = None
    """Samples per optimiser step, over all ranks. With it, the number of ranks changes only dropout and rounding."""

    lr_sched: Annotated[str, TRAINING] = "linear_warmup_cosine_lr"
    """`linear_warmup_cosine_lr`, `linear_warmup_step_lr`, or on the LAVIS stack any schedule in its registry. It starts
    anew with each task, and does not apply under `auto_length`."""
    init_lr: Annotated[float, TRAINING, POSITIVE] = 1e-5
    """The learning rate at its peak."""
    min_lr: Annotated[float, TRAINING, NOT_NEGATIVE] = 0.0
    """The learning rate at its lowest after the peak."""
    warmup_lr: Annotated[float, TRAINING, NOT_NEGATIVE] = 0.0
    """The learning rate at the start of warm-up."""
    warmup_steps: Annotated[int, TRAINING, NOT_NEGATIVE] = 1000
    """The length of warm-up."""
    max_warmup_fraction: Annotated[float, TRAINING, FRACTION] = 0.1
    """Limits warm-up to this share of a task's steps, or under `auto_length` of `min_steps`."""
    lr_decay_rate: Annotated[float, TRAINING, POSITIVE] = 1.0
    """Under `linear_warmup_step_lr`, what the rate is multiplied by in the course of an epoch, after warm-up."""
    weight_decay: Annotated[float, TRAINING, NOT_NEGATIVE] = 0.05
    """AdamW's weight decay."""
    beta2: Annotated[float, TRAINING, BELOW_ONE] = 0.999
    """AdamW's second momentum."""
    adam_epsilon: Annotated[float, TRAINING, POSITIVE] = 1e-8
    """AdamW's epsilon."""
    max_grad_norm: Annotated[float | None, TRAINING, POSITIVE] = None
    """The norm to which the gradient is clipped."""

    def __post_init__(self) -> None:
        require(
            self.batch_size_train != AUTO or self.global_batch_size is not None,
            "batch_size_train=auto needs run.global_batch_size, or a step's size would depend on the GPU",
        )
        require(all(epochs > 0 for epochs in self.task_epochs.values()), "task_epochs must all be above 0")
        require(all(steps > 0 for steps in self.task_steps.values()), "task_steps must all be above 0")
        require(self.auto_length or not self.task_steps, "task_steps needs run.auto_length=true")
        require(
            not self.auto_length or self.lr_sched == RunSettings.lr_sched,
            "lr_sched needs run.auto_length=false, as a length that is chosen on the way has a schedule of its own",
        )
        require(bool(self.validate_steps) or not self.keep_best_step, "keep_best_step needs run.validate_steps")
        require(self.if_learned == "refuse" or bool(self.continue_from), "if_learned needs run.continue_from")
        require(self.output_dir != "", "output_dir must not be empty")
        require(self.min_lr <= self.init_lr, "min_lr must not be above init_lr")
        require(
            self.global_batch_size is None or self.accum_grad_iters == 1,
            "accum_grad_iters follows from global_batch_size; to choose it yourself, set run.global_batch_size=null",
        )

    @property
    def validates(self) -> bool:
        """Whether training scores validation questions."""
        return bool(self.validate_steps) or self.auto_length

    def for_tasks(self, tasks: Sequence[str]) -> "RunSettings":
        """With the epochs of a task that has its own. Tasks that are learned at once take `max_epoch`."""
        return replace(self, max_epoch=self.task_epochs.get(tasks[0], self.max_epoch)) if len(tasks) == 1 else self

    def step_size(self, world_size: int) -> int:
        """Samples per optimiser step, over all ranks."""
        return self.global_batch_size or int(self.batch_size_train) * self.accum_grad_iters * world_size
