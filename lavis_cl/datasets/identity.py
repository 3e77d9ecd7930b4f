"""What makes two records the same: the image's bytes and the text, and never a row's place or a file's name.

A question is known by its image's bytes and its text. So a copy of a photo under another name is the same image. A
resized or recompressed copy is not, and nor is a question the same in other words, or with its options in another
order.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lavis_cl.datasets.image_groups import checksums_in
from lavis_cl.datasets.records import ImageFile, Record, Sample
from lavis_cl.seeds import stable_hash

_FINAL_MARKS = "?. \uff1f\u3002\u061f"  # also as Chinese, Japanese and Arabic write them


def question_hash(image_sha256: str, *texts: str) -> int:
    """Letter case, spaces and the final mark make no difference."""
    return stable_hash(image_sha256, *(" ".join(text.casefold().split()).rstrip(_FINAL_MARKS) for text in texts))


def record_hash(record: Record, image_sha256: str) -> int:
    """Of its own question. With no image, a question such as "Why?" is about what came before it."""
    before = [] if record.image else [record.system, *(turn.question for turn in record.history)]
    return question_hash(image_sha256, *before, record.question)


def turn_hashes(sample: Sample) -> list[int]:
    """Of each of its questions whose answer counts."""
    return [record_hash(turn, sample.image.sha256) for turn in sample.record.turn_by_turn()]


def training_hashes(records: Iterable[Record], images: Mapping[str, ImageFile]) -> list[int]:
    """One for each distinct question that is trained on, in ascending order."""
    return sorted({value for record in records for value in turn_hashes(Sample(record, images[record.image]))})


def is_held_out(sample: Sample, fraction: float) -> bool:
    """All questions about one image are held out together, and so are its copies, and a group in any order."""
    unit = min(checksums_in(sample.image)) if sample.record.image else record_hash(sample.record, "")
    return stable_hash("val", unit) / 2**63 < fraction


def in_order(samples: Iterable[Sample]) -> list[Sample]:
    """As if shuffled, and the same for any order that they come in."""

    def content(sample: Sample) -> tuple[Any, ...]:
        r = sample.record
        texts = (r.question, r.answers, r.system, r.history, r.follow_ups, repr(r.instruction), r.combines)
        return record_hash(r, sample.image.sha256), texts, r.id

    return sorted(samples, key=content)


def with_ids(samples: Sequence[Sample], prefix: str) -> list[Sample]:
    """A record that has no id gets one from its content. Its exact repeats are numbered."""
    uses, named = Counter[str](), []
    for sample in samples:
        record = sample.record
        if not record.id:
            id = f"{prefix}-{stable_hash(record.task, record_hash(record, sample.image.sha256)) % 16**12:012x}"
            uses[id] += 1
            sample = Sample(replace(record, id=id if uses[id] == 1 else f"{id}#{uses[id]}"), sample.image)
        named.append(sample)
    return named


def with_one_name_per_copy(samples: Sequence[Sample]) -> list[Sample]:
    """Copies of an image take the first of their names."""
    first: dict[str, str] = {}
    for sample in samples:
        first[sample.image.sha256] = min(sample.record.image, first.get(sample.image.sha256, sample.record.image))
    return [_named(sample, first[sample.image.sha256]) for sample in samples]


def with_distinct_names(samples: Sequence[Sample]) -> list[Sample]:
    """Images that differ and have one name get their checksums added to it."""
    images = Counter(name for name, _ in {(sample.record.image, sample.image.sha256) for sample in samples})
    return [
        sample
        if images[sample.record.image] == 1
        else _named(sample, f"{sample.record.image}#{sample.image.sha256[:8]}")
        for sample in samples
    ]


def _named(sample: Sample, name: str) -> Sample:
    return sample if sample.record.image == name else Sample(replace(sample.record, image=name), sample.image)
