"""What `results.json` holds.

`results.json` is rewritten after every task. Accuracies are in percent, and lists follow the order of `tasks`. A field
that does not apply may be left out.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator

from lavis_cl.config.roles import Role
from lavis_cl.metrics.scorers import NovelProtocol, Rules
from lavis_cl.metrics.stages import Stage
from lavis_cl.metrics.tally import COMPOSITIONAL, GENERAL, IF_ANY, IF_KNOWN, Scores
from lavis_cl.version import VERSION

FORMAT_VERSION = 2
READING_VERSION = 3  # of the rules by which files become records. It rises when the same files can give other records.

Checksums = dict[str, dict[str, str]]  # by split and task
Versions = dict[str, str | None]  # by package
Revision = Annotated[str, Field(pattern="^[0-9a-f]{40}$")]  # of a model on the hub

logger = logging.getLogger(__name__)


class BenchmarkInfo(BaseModel, frozen=True):
    name: str
    note: str
    reconstruction: bool = False
    object_groups: bool = False
    novel_composition: NovelProtocol | None = None
    disjoint_answers: Mapping[str, Mapping[str, str]] | None = None
    conditions: dict[str, Any]  # what must be the same when a model is trained and when it is scored
    held_out: float = 0.0
    task_scorers: Annotated[dict[str, str], IF_ANY] = {}  # where they differ
    answer_tokens: Annotated[dict[str, int], IF_ANY] = {}  # the limits that stand in place of the model's, by task
    instructions: Annotated[dict[str, str], IF_ANY] = {}  # of the tasks that have their own
    record_kinds: Annotated[list[str], IF_ANY] = []  # how any are more than an image and a short answer
    kinds_by_task: Annotated[dict[str, list[str]], IF_ANY] = {}  # the same, of the tasks that have any
    missing_images: Annotated[dict[str, dict[str, int]], IF_ANY] = {}  # the questions left out, by split and task
    left_out_of_training: Annotated[dict[str, int], IF_ANY] = {}  # the questions that are also scored, by task


class BackboneInfo(BaseModel, frozen=True):
    arch: str
    model_type: str
    note: str
    weights: dict[str, Any]
    revisions: Annotated[dict[str, Revision], IF_ANY] = {}  # by hub name, with those of the method's own models
    fingerprint: str
    precision: str
    file_sha256: Annotated[str | None, IF_ANY] = None


class DeviceInfo(BaseModel, frozen=True):
    type: str
    name: str
    precision: str


class TrainingLog(BaseModel, frozen=True, extra="allow"):
    """Of one task, or of several that were learned at once. The method's report stands beside these fields."""

    task: str = ""
    """Its name."""
    tasks: list[str] = []
    """The tasks that were learned."""
    samples: int = 0
    """The training samples, with any fused ones but no replayed ones."""
    steps: int = 0
    """The optimiser steps."""
    warmup_steps: int = 0
    """Those of them that were warm-up."""
    global_batch_size: int = 0
    """The samples in a step."""
    world_size: int = 0
    """The number of ranks."""
    batch_size: Annotated[int, IF_ANY] = 0
    """The most samples that a rank took at a time."""
    device_name: Annotated[str, IF_ANY] = ""
    """The first rank's device."""
    peak_gpu_gb: Annotated[float, IF_ANY] = 0.0
    """The first rank's peak memory on a GPU, so far."""
    peak_host_gb: Annotated[float, IF_ANY] = 0.0
    """The same in main memory."""
    object_groups: list[int] = []
    """VQACL's object groups, in the order in which they were learned."""
    epoch_losses: list[float] = []
    """Each epoch's mean loss."""
    loss_curve: Annotated[list[float], IF_ANY] = []
    """The mean loss in each of up to 40 equal stretches of the steps."""
    validation: Annotated[list[tuple[int, float]], IF_ANY] = []
    """Pairs of a step and its validation accuracy."""
    routed_validation: Annotated[float | None, IF_KNOWN] = None
    """The validation accuracy after the task, with the router choosing the expert."""
    kept_step: Annotated[int, IF_ANY] = 0
    """With run.keep_best_step, the step whose weights were kept."""
    loss_terms: dict[str, float] = {}
    """The mean of each term of the loss."""
    trainable_parameters: int = 0
    """The parameters that trained."""
    router_parameters: int = 0
    """How many of those were fitted apart, such as a router's."""
    unwritable_answers: int = 0
    """The different training answers that the model could not write."""
    cut_texts: int = 0
    """The task's training questions and answers that were cut."""
    other_cut_texts: Annotated[int, IF_ANY] = 0
    """Other texts that were cut, such as a method's own prompts, since the run was last resumed."""
    seconds: float = 0.0
    """The time since the task began, or was last resumed."""
    kept_bytes: dict[str, int] = {}
    """What the method keeps after this task."""
    experts_unchanged: Annotated[bool, IF_ANY] = False
    """True, unless an expert that was promised to be final has changed. The field is then left out."""

    @property
    def report(self) -> dict[str, Any]:
        return self.model_extra or {}

    def with_report(self, report: Mapping[str, Any]) -> "TrainingLog":
        """In place of the one that it has. No entry replaces a figure of ours."""
        ours = {key: getattr(self, key) for key in TrainingLog.model_fields}
        for key in report.keys() & ours.keys():
            logger.warning("The method reports '%s', which is a figure of ours. It is stored as 'method_%s'.", key, key)
        return TrainingLog(**ours, **{f"method_{k}" if k in ours else str(k): value for k, value in report.items()})


class EarlierRun(BaseModel, frozen=True):
    """A run that trained a model on some of its `tasks`. A task that was given more data is in several."""

    tasks: list[str]
    benchmark: BenchmarkInfo
    datasets: dict[str, Any]
    split: str
    scored_sha256: dict[str, str]  # by task. A test outlives the training data, if that is replaced.
    data_sha256: Annotated[Checksums, IF_ANY] = {}  # of all the shards that it used
    test_scorers: Annotated[dict[str, str], IF_ANY] = {}  # of the tests outside the tasks
    sha256: str  # of what had been learned
    data_root: Annotated[str | None, IF_ANY] = None
    versions: Versions
    reading_version: int

    @property
    def dataset_settings(self) -> dict[str, Any]:
        (section,) = self.datasets.values()
        return section


class _Conditions(BaseModel, frozen=True):
    benchmark: BenchmarkInfo
    """Its `name` and protocol, whether it is a `reconstruction`, and the questions that were left out."""
    seed: int
    """The run's seed."""
    config: dict[str, Any]
    """Every setting, with the defaults."""
    data_sha256: Checksums
    """The data's checksums, by split and task."""
    compositional_scorers: dict[str, str] = {}
    """The scorers of the compositional tests and of the general sets."""
    data_root: Annotated[str | None, IF_ANY] = None
    """Where the data was when the run began."""
    method_file_sha256: str | None = None
    """The checksum of model.method_file."""
    code: Annotated[dict[str, str], IF_ANY] = {}
    """By module, the checksums of the source with which the run began."""
    resumed_code: Annotated[list[dict[str, str]], IF_ANY] = []
    """The same for any other source with which it went on."""
    continued_from: list[EarlierRun] = []
    """The earlier runs that trained the model, each with its tasks, data and checksums."""
    earlier_folders: Annotated[list[str], IF_ANY] = []
    """Where those runs were, the oldest first."""
    text_limit: Annotated[int | None, IF_ANY] = None
    """The number of tokens to which prompts and targets were cut."""
    versions: Versions
    """The versions of the packages."""
    reading_version: int
    """The version of the rules by which the files were read."""

    @property
    def is_from_other_release(self) -> bool:
        return self.versions["lavis-cl"] != VERSION

    @property
    def dataset_settings(self) -> dict[str, Any]:
        (section,) = self.config["datasets"].values()
        return section


class TrainingRecord(_Conditions, frozen=True):
    """How and on what a checkpoint was trained."""

    training: list[TrainingLog]
    backbone: Annotated[BackboneInfo | None, IF_ANY] = None


class Provenance(_Conditions, frozen=True):
    """What was run, so that two results can be compared."""

    tasks: list[str]
    """The tasks, in the order of training."""
    split: str
    """The split that was scored."""
    scorer: str
    """Its scorer. Where the tasks have different ones, those are in `benchmark.task_scorers`."""
    method: dict[str, Any]
    """The method's name and settings."""
    preset_of: Annotated[str | None, IF_ANY] = None
    """For a preset, the method that it configures."""
    backbone: BackboneInfo
    """The model type, the weights' sources, fingerprint and revisions on the hub, and the precision."""
    sample_counts: dict[str, dict[str, int]]
    """The number of questions, by split and task."""
    roles: dict[str, Role]
    """The role of each setting."""
    device: Annotated[DeviceInfo | None, IF_ANY] = None
    """The first rank's device when the run began."""
    resumed_with: Annotated[list[Versions], IF_ANY] = []
    """Any other versions with which it was resumed."""
    run_id: Annotated[str | None, IF_ANY] = None
    """A hash of how the run began, which its snapshots and journals carry too."""
    checkpoint: Annotated[str | None, IF_ANY] = None
    """In an evaluation, what was scored."""
    trained: Annotated[TrainingRecord | None, IF_ANY] = None
    """In an evaluation, how that checkpoint was trained."""
    rescored_from: Annotated[str | None, IF_ANY] = None
    """In a rescored copy, where it came from."""
    joined_from: Annotated[str | None, IF_ANY] = None
    """In the sequence that `learn` puts together, a hash of the old run's settings, so that its seeds are pooled. The
    first row of such a matrix may hold several tasks."""

    def scorer_of(self, task: str) -> str:
        return self.benchmark.task_scorers.get(task, self.scorer)

    def sha256_of_test(self, name: str) -> str:
        """Of a compositional test or a general set."""
        return (self.data_sha256.get(COMPOSITIONAL, {}) | self.data_sha256.get(GENERAL, {}))[name]

    @property
    def rules(self) -> Rules:
        return Rules(
            scorers={task: self.scorer_of(task) for task in self.tasks},
            test_scorers=self.compositional_scorers,
            styles=self.benchmark.disjoint_answers,
            novel=self.benchmark.novel_composition,
            tidied=self.benchmark.name == "custom",
            is_joined=bool(self.joined_from),
        )

    def record(self, training: Sequence[TrainingLog]) -> TrainingRecord:
        shared = TrainingRecord.model_fields.keys() - {"training"}
        return TrainingRecord(training=list(training), **{key: getattr(self, key) for key in shared})


class WrongAnswer(BaseModel, frozen=True):
    task: str
    id: str
    thumbnail: str


class Measurements(Scores, frozen=True):
    """All that scoring adds to the results."""

    stages_sha256: dict[str, str]
    """The checksum of each stage's file."""
    cut_questions: int = 0
    """The scored questions that were cut."""
    unanswerable_questions: Annotated[int, IF_ANY] = 0
    """The scored questions none of whose references the model could write."""
    wrong_answers: list[WrongAnswer] = []
    """The mistakes that the report shows."""
    seconds_per_answer: Annotated[float, IF_ANY] = 0.0
    """The time of an answer in the latest row, in batches and without encoding the images."""

    @field_validator("stages")
    @classmethod
    def _are_stages(cls, stages: dict[str, int]) -> dict[str, int]:
        return {Stage.named(name).name: count for name, count in stages.items()}

    @property
    def stages_done(self) -> list[Stage]:
        return [Stage.named(name) for name in self.stages]


class Results(Provenance, Measurements, frozen=True):
    training: list[TrainingLog] = []
    """An entry for each row of `matrix`. An evaluation has `trained` instead."""
    kept_bytes: Annotated[dict[str, int], IF_ANY] = {}
    """The bytes kept of old `images`, `questions`, `answers` and `statistics`, and of all learned `weights`."""

    @classmethod
    def of(cls, provenance: Provenance, measured: Measurements, training: Sequence[TrainingLog] = ()) -> "Results":
        kept = training[-1].kept_bytes if training else {}
        return cls(**dict(provenance), **dict(measured), training=list(training), kept_bytes=kept)

    @property
    def provenance(self) -> Provenance:
        return Provenance(**{key: getattr(self, key) for key in Provenance.model_fields})

    @property
    def training_record(self) -> TrainingRecord:
        """Of the model that was scored."""
        return self.trained or self.record(self.training)

    def as_stored(self) -> dict[str, Any]:
        left_out = {"training"} if self.trained else set()
        return {"format_version": FORMAT_VERSION} | self.model_dump(mode="json", exclude=left_out)
