"""Sorts runs into what may share a table (a comparison) and what may share a row (a variant)."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase
from typing import Any, TypeVar

from lavis_cl.methods.registry import family
from lavis_cl.stored import FREE_KEYS, StoredRun

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
# Keys of `run` that say how a model is measured, or which repeat it is, and not how it is trained.
_NOT_TRAINING = (*FREE_KEYS, "seed", "eval_split", "shuffled_control", "score_experts", "batch_size_eval", "device")
_REPEATS = ("seeds", "task orders", "novel groups")  # the parts of `Entry.repeat`


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _flat(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


class Entry(StoredRun):
    """A finished run, or an evaluation of one, as the report sees it."""

    @property
    def trained(self) -> dict[str, Any]:
        return self.results.get("trained", self.results)

    @property
    def order(self) -> tuple[str, ...]:
        lessons = [*self.trained.get("continued_from", ()), *self.trained["training"]]
        return tuple(task for lesson in lessons for task in lesson["tasks"])

    @property
    def is_sequence(self) -> bool:
        """Whether it was scored after each task."""
        return not self.is_evaluation and len(self.results["matrix"]) == len(self.results["tasks"])

    @property
    def unrehearsed(self) -> list[str]:
        """The old tasks whose generator, at some later task, wrote nothing that could be used."""
        written = (lesson.get("generated_questions", {}) for lesson in self.trained["training"])
        return [task for lesson in written for task, counts in lesson.items() if counts.get("well_formed") == 0]

    def by_task(self, row: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.results["tasks"], row, strict=False))

    @cached_property
    def setting(self) -> dict[str, str]:
        """What must be equal for two accuracies to be comparable."""
        results, model = self.results, self.results["config"]["model"]
        (data,) = self.trained["config"]["datasets"].values()
        training_data = sorted(self.trained["data_sha256"]["train"].items())
        if results["benchmark"]["novel_composition"]:  # VQACL averages over the choices of the novel group
            training_data = [("novel composition", data["max_train_per_task"])]
        (scored_data,) = results["config"]["datasets"].values()
        setting = {
            "benchmark": results["benchmark"]["name"],
            "split": results["split"],
            "scored questions": sorted(results["data_sha256"][results["split"]].items()),
            "training questions": training_data,
            "scorer": results["scorer"],
            "backbone": [results["backbone"].get(key) for key in ("model_type", "fingerprint", "file_sha256")],
            "precision": results["backbone"]["precision"],
            "image size or processor": (model["image_size"], scored_data["vis_processor"].get("eval")),
            "prompt or decoding": [
                model[key] for key in ("prompt", "question_cleaning", "max_text_tokens", "decoding")
            ],
        }
        return {name: repr(value) for name, value in setting.items()}

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """The settings of training, by dotted key. Seed and task order are not among them."""
        config = self.trained["config"]
        (data,) = config["datasets"].values()
        unlabelled = self.trained["data_sha256"].get("unlabelled", {})
        return {
            **_flat(self.results["method"], "method."),  # an evaluation may have changed some
            "method.file": (self.trained["method_file_sha256"] or "")[:8] or None,
            "method.evaluated_with": self._edited_method,
            "method.unlabelled": [f"{name} {sha[:6]}" for name, sha in unlabelled.items()] or None,
            **_flat({key: value for key, value in config["run"].items() if key not in _NOT_TRAINING}),
            **_flat({"lora": config["model"]["lora"]}),
            "adapt_image_encoder": config["model"].get("adapt_image_encoder"),
            "adapter_placement": config["model"].get("adapter_placement", "qformer"),
            "global_batch_size": self.trained["training"][0]["global_batch_size"],
            "accum_grad_iters": None,  # it matters only through the one above
            "precision": None,  # part of the setting
            "augmentation": data["vis_processor"].get("train"),
            "object_groups": self.trained["benchmark"]["object_groups"],
            "continue_from": "".join(run["sha256"][:8] for run in self.trained.get("continued_from", ())[-1:]) or None,
            "tasks_learned": len(self.order),
        }

    @property
    def _edited_method(self) -> str | None:
        """The method's file, if an evaluation ran another than the training did."""
        used = self.results["method_file_sha256"]
        return None if used == self.trained["method_file_sha256"] else (used or "")[:8]

    @property
    def versions(self) -> set[str]:
        """Of lavis-cl, that had a part in its numbers."""
        parts = [self.results["versions"], self.trained.get("versions"), *self.results.get("resumed_with", ())]
        return {part["lavis-cl"] for part in parts if part}

    @property
    def repeat(self) -> tuple[Any, ...]:
        """What tells two runs of one variant apart."""
        return self.results["seed"], self.order, self.results["benchmark"]["conditions"].get("novel_group")

    @cached_property
    def with_evaluations(self) -> list["Entry"]:
        """Itself, and the evaluations of its last checkpoint that were made in the same setting."""
        others = (Entry(path.parent) for path in sorted(self.path.glob("evaluations/*/results.json")))
        return [self, *(e for e in others if e.results["complete"] and e._identity == self._identity)]

    @property
    def _identity(self) -> tuple[Any, ...]:
        return self.setting, self.recipe, self.repeat, self.trained["training"][-1]["epoch_losses"]

    @cached_property
    def experts(self) -> dict[str, dict[str, float]] | None:
        """expert -> task -> accuracy, in training order."""
        if scored := self._with_experts:
            figures = scored.results["experts"]
            return dict(zip(figures["names"], map(scored.by_task, figures["matrix"]), strict=True))
        return None

    @property
    def oracle(self) -> dict[str, float] | None:
        scored = self._with_experts
        return scored.by_task(scored.results["experts"]["oracle"]) if scored else None

    @property
    def _with_experts(self) -> "Entry | None":
        return next((entry for entry in self.with_evaluations if entry.results["experts"]), None)

    @property
    def compositional(self) -> dict[tuple[str, str, str], dict[str, Any]]:
        """(test, scorer, checksum of its questions) -> figures."""
        return {
            entry.compositional_key(name): figures
            for entry in reversed(self.with_evaluations)
            for name, figures in entry.results["compositional"].items()
        }

    def compositional_key(self, name: str) -> tuple[str, str, str]:
        return name, self.results["compositional_scorers"][name], self.results["data_sha256"]["compositional"][name]


@dataclass
class Variant:
    """Runs that differ in seed or task order only."""

    label: str
    runs: list[Entry]


@dataclass
class Comparison:
    variants: list[Variant]
    remarks: list[str]

    @property
    def runs(self) -> list[Entry]:
        return [run for variant in self.variants for run in variant.runs]

    @property
    def tasks(self) -> list[str]:
        return self.runs[0].results["tasks"]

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
        results = self.runs[0].results
        backbone = f"{results['backbone']['arch']} ({results['backbone']['model_type']})"
        return f"{results['benchmark']['name']}, {results['split']} split, {backbone}, scorer {results['scorer']}"

    @property
    def notes(self) -> list[str]:
        notes = (run.results[part]["note"] for run in self.runs for part in ("benchmark", "backbone"))
        return [*dict.fromkeys(filter(None, notes)), *self.remarks]


def compare(runs: Sequence[Entry]) -> list[Comparison]:
    groups = list(grouped(runs, lambda run: repr(run.setting)).values())
    differing = [name for name in runs[0].setting if len({run.setting[name] for run in runs}) > 1]
    apart = f"The runs given differ in {', '.join(differing)}, and so stand in {len(groups)} separate sets of tables."
    return [_comparison(group, [apart] if differing else []) for group in groups]


def _comparison(runs: Sequence[Entry], remarks: list[str]) -> Comparison:
    variants = []
    for alike in grouped(runs, lambda run: repr(sorted(run.recipe.items()))).values():
        repeats = grouped(sorted(alike, key=lambda run: run.is_evaluation), lambda run: run.repeat).values()
        for first, *copies in repeats:
            remarks += [f"{copy.path} is left out: it has the seed and task order of {first.path}." for copy in copies]
        variants.append(Variant(_label(alike[0].recipe, [run.recipe for run in runs]), [same[0] for same in repeats]))
    for index, kind in enumerate(_REPEATS):
        values = [frozenset(run.repeat[index] for run in variant.runs) for variant in variants]
        if len(set(values)) > 1:
            remarks.append(f"The rows do not all have the same {kind}.")
    for variant in variants:
        if tasks := dict.fromkeys(task for run in variant.runs for task in run.unrehearsed):
            remarks.append(f"{variant.label} at times generated no usable question for: {', '.join(tasks)}.")
    if len(versions := sorted({version for run in runs for version in run.versions})) > 1:
        remarks.append(f"These numbers come from different versions of lavis-cl: {', '.join(versions)}.")
    trained = sum(lesson.get("cut_texts", 0) for lesson in runs[0].trained["training"])
    if (scored := runs[0].results.get("cut_questions", 0)) or trained:
        remarks.append(f"{scored} scored questions and {trained} training texts were cut to fit the model.")
    return Comparison(variants, remarks)


def _label(recipe: dict[str, Any], recipes: Sequence[dict[str, Any]]) -> str:
    """The method's name, with each setting in which the table's rows differ."""
    name = recipe["method.name"]
    siblings = [other for other in recipes if family(other["method.name"]) == family(name)]
    shown = [
        f"{key.removeprefix('method.')}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in recipe.items()
        if key != "method.name"
        and any(other.get(key) != value for other in (siblings if key.startswith("method.") else recipes))
    ]
    return f"{name} ({', '.join(shown)})" if shown else name
