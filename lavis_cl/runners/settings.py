"""The keys of the `run` section."""

from dataclasses import dataclass

from lavis.common import optims  # noqa: F401  (registers the schedulers; `import lavis` does not)
from lavis.common.registry import registry
from omegaconf import MISSING

from lavis_cl.settings import require, require_fraction, require_not_negative, require_one_of, require_positive


@dataclass
class DeviceSettings:
    """What any use of a model needs."""

    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    num_workers: int = 0
    batch_size_eval: int = 32

    def __post_init__(self) -> None:
        require_one_of(self, device=["auto", "cpu", "cuda"], precision=["auto", "fp32", "bf16"])
        require_positive(self, "batch_size_eval")
        require_not_negative(self, "num_workers")


@dataclass
class RunSettings(DeviceSettings):
    task: str = "continual_vqa"
    runner: str = "runner_continual"
    output_dir: str = MISSING
    continue_from: str | None = None
    eval_split: str = "test"
    shuffled_control: bool = False
    score_experts: bool = False
    tensorboard: bool = False
    feature_cache_gb: float = 100.0

    checkpoint_minutes: float = 15.0
    checkpoint_steps: int | None = None
    keep_checkpoints: int | None = None

    target_rule: str = "most_frequent"
    max_epoch: int = 3
    batch_size_train: int = 16
    accum_grad_iters: int = 1
    global_batch_size: int | None = None

    lr_sched: str = "linear_warmup_cosine_lr"
    init_lr: float = 1e-5
    min_lr: float = 0.0
    warmup_lr: float = 0.0
    warmup_steps: int = 1000
    max_warmup_fraction: float = 0.1
    lr_decay_rate: float = 1.0
    weight_decay: float = 0.05
    beta2: float = 0.999
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of(
            self,
            task=["continual_vqa"],
            runner=["runner_continual"],
            eval_split=["train", "val", "test"],
            target_rule=["most_frequent", "sampled_weighted"],
            lr_sched=registry.list_lr_schedulers(),
        )
        require_positive(self, "max_epoch", "batch_size_train", "accum_grad_iters")
        require_positive(self, "global_batch_size", "init_lr", "lr_decay_rate", "max_grad_norm")
        require_not_negative(self, "feature_cache_gb", "min_lr", "warmup_lr", "warmup_steps")
        require_positive(self, "checkpoint_minutes", "checkpoint_steps", "keep_checkpoints")
        require_not_negative(self, "weight_decay")
        require(self.output_dir != "", "output_dir must not be empty")
        require(self.min_lr <= self.init_lr, "min_lr must not be above init_lr")
        require_fraction(self, "max_warmup_fraction")
        require(0 <= self.beta2 < 1, "beta2 must be at least 0 and below 1")
        require(
            self.global_batch_size is None or self.accum_grad_iters == 1,
            "accum_grad_iters follows from global_batch_size; to choose it yourself, set run.global_batch_size=null",
        )

    def step_size(self, world_size: int) -> int:
        """Samples per optimiser step, over all ranks."""
        return self.global_batch_size or self.batch_size_train * self.accum_grad_iters * world_size
