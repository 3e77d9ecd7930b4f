"""Sorts runs into what may share a table (a comparison) and what may share a row (a variant)."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from string import ascii_uppercase
from typing import Any, TypeVar

from lavis_cl.catalogue import catalogue, paper_name
from lavis_cl.config.roles import ADAPTERS, BINDING, FREE, SCORING, TRAINING, Role, role_of
from lavis_cl.config.settings import flattened
from lavis_cl.metrics.tally import split_of
from lavis_cl.storage.first_release import UNSTATED
from lavis_cl.storage.results import Results, TrainingRecord
from lavis_cl.storage.stored_run import StoredRun

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
_REPEATS = ("seeds", "task orders", "novel groups")  # the parts of `Entry.repeat`


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def settings_with(config: Mapping[str, Any], results: Results, *roles: Role) -> dict[str, Any]:
    """Those with one of these roles. The method's are left out, since methods are always rows."""
    flat = (item for item in flattened(config).items() if item not in UNSTATED)
    return {k: v for k, v in flat if role_of(k, results.roles) in roles and "model.method." not in k}


class Entry(StoredRun):
    """A finished run, or an evaluation of one, as the report sees it."""

    @cached_property
    def trained(self) -> TrainingRecord:
        return self.results.training_record

    @property
    def order(self) -> tuple[str, ...]:
        earlier = (task for run in self.trained.continued_from for task in run.tasks)
        return (*earlier, *(task for log in self.trained.training for task in log.tasks))

    @property
    def base_method(self) -> str:
        """The same for a method and its presets, which share their settings."""
        return self.results.preset_of or self.results.method["name"]

    @property
    def is_sequence(self) -> bool:
        """Whether it was scored after each task."""
        return not self.is_evaluation and (
            bool(self.results.joined_from) or len(self.results.matrix) == len(self.results.tasks)
        )

    @property
    def unrehearsed(self) -> list[str]:
        """The old tasks whose generator, at some later task, wrote nothing that could be used."""
        written = (log.report.get("generated_questions", {}) for log in self.trained.training)
        return [task for by_task in written for task, counts in by_task.items() if counts.get("well_formed") == 0]

    def by_task(self, row: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.results.tasks, row, strict=False))

    @cached_property
    def setting(self) -> dict[str, str]:
        """What must be equal for two accuracies to be comparable."""
        results, backbone = self.results, self.results.backbone
        training_data: Any = sorted(self.trained.data_sha256["train"].items())
        if results.benchmark.novel_composition:  # VQACL averages over the choices of the novel group
            training_data = [("novel composition", self.trained.dataset_settings["max_train_per_task"])]
        setting = {
            "benchmark": results.benchmark.name,
            "split": results.split,
            "scored questions": sorted(results.data_sha256[results.split].items()),
            "training questions": training_data,
            "scorer": [results.scorer, sorted(results.benchmark.task_scorers.items())],
            "lengths of answers": sorted(results.benchmark.answer_tokens.items()),
            "backbone": [backbone.fingerprint, backbone.file_sha256],
            "precision": backbone.precision,
            "image processor": results.dataset_settings["vis_processor"].get("eval"),
            **settings_with(results.config, results, BINDING, SCORING),
        }
        return {name: repr(value) for name, value in setting.items()}

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """The settings of training, by dotted key. Seed and task order are not among them."""
        trained, roles = self.trained, self.results.roles
        method = flattened(self.results.method, "method.")  # an evaluation may have changed some
        unlabelled = trained.data_sha256.get("unlabelled", {})
        others = settings_with({key: trained.config[key] for key in ("run", "model")}, self.results, TRAINING, ADAPTERS)
        return {
            **{
                key: value
                for key, value in method.items()
                if role_of(f"model.{key}", roles) != FREE and (f"model.{key}", value) not in UNSTATED
            },
            "method.file": (trained.method_file_sha256 or "")[:8] or None,
            "method.evaluated_with": self._edited_method,
            "method.unlabelled": [f"{name} {sha[:6]}" for name, sha in unlabelled.items()] or None,
            **{key.partition(".")[2]: value for key, value in others.items()},
            "global_batch_size": trained.training[0].global_batch_size,
            "augmentation": trained.dataset_settings["vis_processor"].get("train"),
            "object_groups": trained.benchmark.object_groups,
            "continue_from": (self.results.joined_from or "".join(run.sha256 for run in trained.continued_from[-1:]))[
                :8
            ]
            or None,
            "tasks_learned": len(self.order),
        }

    @property
    def _edited_method(self) -> str | None:
        """The method's file, if an evaluation ran another than the training did."""
        used = self.results.method_file_sha256
        return None if used == self.trained.method_file_sha256 else (used or "")[:8]

    def versions(self, package: str) -> set[str]:
        """Those that had a part in its numbers."""
        parts = [self.results.versions, self.trained.versions, *self.results.resumed_with]
        return {str(part[package]) for part in parts if part}

    @property
    def repeat(self) -> tuple[Any, ...]:
        """What tells two runs of one variant apart."""
        return self.results.seed, self.order, self.results.benchmark.conditions.get("novel_group")

    @cached_property
    def with_evaluations(self) -> list["Entry"]:
        """Itself, and the evaluations of its last checkpoint that were made in the same setting."""
        return [self, *(other for other in self.evaluations() if other._identity == self._identity)]

    @property
    def _identity(self) -> tuple[Any, ...]:
        return self.setting, self.recipe, self.repeat, self.trained.training[-1].epoch_losses

    @cached_property
    def experts(self) -> dict[str, dict[str, float]] | None:
        """expert -> task -> accuracy, in training order."""
        if (scored := self._with_experts) and (figures := scored.results.experts):
            return dict(zip(figures.names, map(scored.by_task, figures.matrix), strict=True))
        return None

    @property
    def oracle(self) -> dict[str, float] | None:
        scored = self._with_experts
        return scored.by_task(scored.results.experts.oracle) if scored and scored.results.experts else None

    @property
    def with_true_task(self) -> dict[str, float] | None:
        """Each task's accuracy when its own expert answers. Version 0.1 has it only where every expert was scored."""
        if self.results.true_task:
            return self.by_task(self.results.true_task)
        return {task: self.experts[task][task] for task in self.results.tasks} if self.experts else None

    @property
    def _with_experts(self) -> "Entry | None":
        return next((entry for entry in self.with_evaluations if entry.results.experts), None)

    @property
    def compositional(self) -> dict[tuple[str, str, str], dict[str, Any]]:
        """(test, scorer, checksum of its questions) -> figures."""
        return {
            entry.compositional_key(name): figures
            for entry in reversed(self.with_evaluations)
            for name, figures in entry.results.compositional.items()
        }

    def compositional_key(self, name: str) -> tuple[str, str, str]:
        """It serves the general questions too."""
        return name, self.results.compositional_scorers[name], self.results.data_sha256[split_of(name)][name]


@dataclass
class Variant:
    """Runs that differ in seed or task order only."""

    key: str  # the method's name and the settings that tell it apart, as they are typed
    label: str  # as it is shown
    runs: list[Entry]

    @property
    def method(self) -> str:
        return self.runs[0].results.method["name"]


@dataclass
class Comparison:
    variants: list[Variant]
    remarks: list[str]

    @property
    def runs(self) -> list[Entry]:
        return [run for variant in self.variants for run in variant.runs]

    @property
    def tasks(self) -> list[str]:
        return self.runs[0].results.tasks

    @property
    def spread_note(self) -> str:
        kinds = [
            kind
            for index, kind in enumerate(_REPEATS)
            if any(len({run.repeat[index] for run in variant.runs}) > 1 for variant in self.variants)
        ]
        return f" Mean ± standard deviation over {' and '.join(kinds)}." if kinds else ""

    @property
    def order_names(self) -> dict[tuple[str, ...], str]:
        """Letters, since numbers would pass for those of the published orders."""
        orders = grouped(self.runs, lambda run: run.order)
        return {order: ascii_uppercase[index % 26] * (index // 26 + 1) for index, order in enumerate(orders)}

    @property
    def title(self) -> str:
        return f"{self.backbone} on {self.benchmark}"

    @property
    def backbone(self) -> str:
        backbone = self.runs[0].results.backbone
        if backbone.model_type == "default" and "pretrained" in backbone.weights:
            return PurePath(backbone.weights["pretrained"]).name
        usual = paper_name("backbones", backbone.arch)
        return catalogue()["model_types"].get(f"{backbone.arch}/{backbone.model_type}", usual)

    @property
    def benchmark(self) -> str:
        info = self.runs[0].results.benchmark
        return paper_name("benchmarks", info.name) + " with disjoint answers" * bool(info.disjoint_answers)

    @property
    def rivals(self) -> list[int]:
        """The variants that learn in sequence, by their index."""
        return [
            n
            for n, variant in enumerate(self.variants)
            if len(variant.runs[0].trained.training) > 1 or len(self.tasks) == 1
        ]

    def fusion_pairs(self) -> list[tuple[Variant, Variant]]:
        """The variants that differ in knowledge fusion alone, with it and without."""
        return [
            (fused, plain)
            for fused in self.variants
            for plain in self.variants
            if (recipe := fused.runs[0].recipe).get("method.fusion")
            and recipe | {"method.fusion": False} == plain.runs[0].recipe
        ]

    @property
    def notes(self) -> list[str]:
        notes = (part.note for run in self.runs for part in (run.results.benchmark, run.results.backbone))
        return [*dict.fromkeys(filter(None, notes))]


def compare(runs: Sequence[Entry]) -> list[Comparison]:
    groups = list(grouped(runs, lambda run: repr(sorted(run.setting.items()))).values())
    names = dict.fromkeys(name for run in runs for name in run.setting)
    differing = [name for name in names if len({run.setting.get(name) for run in runs}) > 1]
    apart = f"The runs given differ in {', '.join(differing)}, and so stand in {len(groups)} separate sets of tables."
    return [_comparison(group, [apart] if differing else []) for group in groups]


def _comparison(runs: Sequence[Entry], remarks: list[str]) -> Comparison:
    variants = []
    for alike in grouped(runs, lambda run: repr(sorted(run.recipe.items()))).values():
        repeats = grouped(sorted(alike, key=lambda run: run.is_evaluation), lambda run: run.repeat).values()
        for first, *copies in repeats:
            remarks += [f"{copy.path} is left out: it has the seed and task order of {first.path}." for copy in copies]
        variants.append(Variant(label := _label(alike[0], runs), label, [same[0] for same in repeats]))
    for index, kind in enumerate(_REPEATS):
        values = [frozenset(run.repeat[index] for run in variant.runs) for variant in variants]
        if len(set(values)) > 1:
            remarks.append(f"The rows do not all have the same {kind}.")
    for variant in variants:
        if tasks := dict.fromkeys(task for run in variant.runs for task in run.unrehearsed):
            remarks.append(f"{variant.label} at times generated no usable question for: {', '.join(tasks)}.")
    for package in ("lavis-cl", "transformers"):
        if len(versions := sorted({version for run in runs for version in run.versions(package)})) > 1:
            remarks.append(f"These numbers come from different versions of {package}: {', '.join(versions)}.")
    trained = sum(log.cut_texts for log in runs[0].trained.training)
    if (scored := runs[0].results.cut_questions) or trained:
        remarks.append(f"{scored} scored questions and {trained} training texts were cut to fit the model.")
    return Comparison(variants, remarks)


def _label(run: Entry, runs: Sequence[Entry]) -> str:
    """The method's name, with each setting in which the table's rows differ."""
    recipe, recipes, name = run.recipe, [other.recipe for other in runs], run.results.method["name"]
    siblings = [other.recipe for other in runs if other.base_method == run.base_method]
    shown = [
        f"{key.removeprefix('method.')}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in recipe.items()
        if key != "method.name"
        and any(other.get(key) != value for other in (siblings if key.startswith("method.") else recipes))
    ]
    return f"{name} ({', '.join(shown)})" if shown else name
