"""Joint training: one adapter learns the shuffled union of all tasks, with no rebalancing between them."""

from collections.abc import Sequence

from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import Vanilla


@register_method("joint")
class Joint(Vanilla):
    def task_sets(self, tasks: Sequence[str]) -> list[list[str]]:
        return [list(tasks)]
