import hashlib
import random
import re
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from lavis_cl.datasets.scenes.builder import ScenesBuilder
from lavis_cl.datasets.scenes.questions import TASKS, ask, ask_composed
from lavis_cl.datasets.scenes.world import CELL, COLORS, PLACES, SHAPES, draw_scene, render
from lavis_cl.datasets.selection import SPLITS
from recipes.tiny import corpus

seeds = st.integers(0, 10**6)


def matching(scene, question):
    """The groups that have everything the question mentions."""
    mentioned = set(re.findall("|".join([*COLORS, *SHAPES, *PLACES, r"\d"]), question))
    return [g for g in scene.groups if mentioned <= {g.color, g.shape, g.place, str(g.count)}]


@given(seeds, st.sampled_from([*TASKS, "composed"]))
def test_answers_are_true_and_unambiguous(seed, task):
    rng = random.Random(seed)
    scene = draw_scene(rng, "test")
    question, answer = ask_composed(scene, rng)[:2] if task == "composed" else ask(scene, task, rng)
    groups = matching(scene, question)
    if answer in ("yes", "no"):
        assert bool(groups) == (answer == "yes")
    else:
        (group,) = groups
        assert answer in (group.color, group.shape, group.place, str(group.count), f"{group.color} {group.shape}")
        assert answer not in question


@given(seeds)
def test_the_picture_shows_the_counts_colours_and_places(seed):
    scene = draw_scene(random.Random(seed), "train")
    image, seen = render(scene), Counter()
    for row in range(4):
        for column in range(4):
            pixel = image.getpixel((CELL * column + CELL // 2, CELL * row + CELL // 2))
            for name, color in COLORS.items():
                if all(abs(a - b) <= 15 for a, b in zip(pixel, color, strict=True)):
                    seen[f"{'top' if row < 2 else 'bottom'} {'left' if column < 2 else 'right'}", name] += 1
    assert seen == {(group.place, group.color): group.count for group in scene.groups}


def test_no_layout_is_shared_by_pretraining_and_the_splits():
    rng = random.Random(0)
    layouts = [{corpus.pretraining_scene(rng).layout for _ in range(3000)}]
    builder = ScenesBuilder()
    records = list(builder.read_records())
    for split in ("train", "val", "test"):
        layouts.append({builder.images[record.image].layout for name, record in records if name == split})
    assert len(set().union(*layouts)) == sum(map(len, layouts))


def test_compositional_questions_are_never_trained_on():
    records = list(ScenesBuilder().read_records())
    composed = {record.question for record in ScenesBuilder().read_compositional("test")["composed"].records}
    assert composed and not composed & {record.question for split, record in records if split == "train"}


def test_the_benchmark_is_fixed():
    """Published numbers depend on these very questions and scenes."""
    builder = ScenesBuilder()
    records = (r for split in SPLITS for r in builder._ask(split) if split != "train" or not r.combines)
    rows = [(r.id, r.question, r.answers, repr(builder.images[r.image])) for r in records]
    assert hashlib.sha256(repr(rows).encode()).hexdigest()[:16] == "384a702e341068ef"
