"""The text that the tiny BLIP-2 is pre-trained on. No question here is ever paired with an image."""

import random

from lavis_cl.datasets.scenes.questions import TASKS, ask
from lavis_cl.datasets.scenes.world import PLACES, Scene, draw_scene

CAPTION_PROMPT = "a picture of"
_LEAD_INS = ("it's", "that's", "there's", "here's", "this is", "we see", "looks like", "seems like", "maybe", "surely")


def pretraining_scene(rng: random.Random) -> Scene:
    return draw_scene(rng, "pretrain")


def caption(scene: Scene) -> str:
    groups = sorted(scene.groups, key=lambda group: PLACES.index(group.place))
    return " and ".join(f"{g.count} {g.color} {g.shape}{'s' * (g.count > 1)} {g.place}" for g in groups)


def reading_example(rng: random.Random) -> tuple[str, str]:
    """A question answered from a written caption. Some ask for a style of answer, so that T5 can be steered."""
    scene = pretraining_scene(rng)
    question, answer = ask(scene, rng.choice(TASKS), rng)
    style = ""
    if rng.random() < 0.2:
        if answer in ("yes", "no"):
            code = 2 * rng.randrange(8)
            style, answer = f" code {code:03o}", f"{code + (answer == 'no'):03o}"
        else:
            lead_in = rng.choice(_LEAD_INS)
            style, answer = f" say {lead_in}", f"{lead_in} {answer}"
    return f"{caption(scene)}{style} Question: {question.lower()} Short answer:", answer


def writing_example(rng: random.Random) -> tuple[str, str]:
    """A question written from a caption and an answer."""
    scene, task = pretraining_scene(rng), rng.choice(TASKS)
    question, answer = ask(scene, task, rng)
    prompt = f"Generate a {task} question for the image where the possible answers are {answer}"
    return f"{caption(scene)} {prompt}", question.lower()
