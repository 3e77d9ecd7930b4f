"""Which records each rank trains on in each optimiser step."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lavis_cl.datasets.records import Record
from lavis_cl.runners.batches import chunks

ByGroup = Mapping[int | None, Sequence[Record]]  # parts of a task that are learned in turn, by object group


def by_object_group(records: Sequence[Record], real: Sequence[Record], seed: int) -> ByGroup:
    """VQACL's inner sequence, in random order. A generated record joins its image's group, known from `real`."""
    group_of = {record.image: record.group for record in real}
    groups = sorted({group for group in group_of.values() if group is not None})
    random.Random(seed).shuffle(groups)
    return {group: [record for record in records if group_of[record.image] == group] for group in groups}


@dataclass(frozen=True)
class MicroBatch:
    records: Sequence[Record]
    weight: float  # of its mean loss, so that DDP's mean over ranks is the mean over the step's samples


def plan_epoch(
    records: Sequence[Record], seed: int, step_size: int, batch_size: int, rank: int, world_size: int
) -> list[list[MicroBatch]]:
    """This rank's micro-batches for each step of one epoch.

    The steps depend on the seed and the step size alone. No record is dropped or repeated to even out the ranks: a rank
    with no share of a step runs one record at weight 0, so that it still joins the exchange of gradients.
    """
    shuffled = random.Random(seed).sample(records, len(records))
    return [
        [MicroBatch(part, len(part) * world_size / len(step)) for part in chunks(step[rank::world_size], batch_size)]
        or [MicroBatch(step[:1], 0.0)]
        for step in chunks(shuffled, step_size)
    ]
