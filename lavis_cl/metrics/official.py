"""The official scorers of CoIN, UCIT and MLLM-DCL. Their defects are kept, since published figures rest on them."""

import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from lavis_cl.metrics.answers import Scorer, leave_one_out, normalize
from lavis_cl.metrics.free_form import overlap

_CHOICE_SOURCES = ("AI2D", "TQA", "VQA", "SciVerse")  # of MLLM-DCL's science task


def _against_first(is_right: Callable[[str, str], bool | float]) -> Scorer:
    return lambda prediction, references: float(is_right(prediction.strip(), references[0]))


def _unless_unanswerable(is_right: Callable[[str, str], bool | float]) -> Scorer:
    """The word is looked for with its capital, and then both sides are put in lower case."""
    return _against_first(lambda said, true: "Unanswerable" not in said and is_right(said.lower(), true.lower()))


def _scienceqa(said: str, true: str) -> bool:
    """It takes any word of one character for the letter, such as the `s` of `It's`."""
    letter = re.match(r"([A-E])(\. |$)", said) or re.search(r"\b(\w)\b", said)
    return letter is not None and letter[1].upper() == true


def _textvqa(prediction: str, references: Sequence[str]) -> float:
    def clean(answer: str) -> str:
        return normalize(answer.lower().replace(",", "").replace("?", "").replace("'s", " 's"))

    return leave_one_out([clean(reference) == clean(prediction) for reference in references])


def _grounding(said: str, true: str) -> bool:
    """It deletes the square brackets and then two more characters, so the last number loses a digit."""
    try:
        box, wanted = (
            [*map(float, text.split(","))] for text in (re.sub(r"[\[\]]", "", said)[1:-1], true.strip("[] "))
        )
    except ValueError:
        return False
    return len(box) == len(wanted) == 4 and overlap(box, wanted) > 0.5


def _sensing_and_driving(said: str, true: str) -> bool:
    if " " in true:
        return true in said
    true = true.replace(".", "")
    return (
        any(form in said for form in (f" {true}", f"{true} ", f"{true}.", f"{true},")) if " " in said else true in said
    )


def is_science_choice(image: str) -> bool:
    return PurePath(image).name.partition("_")[0] in _CHOICE_SOURCES


def science(prediction: str, references: Sequence[str], question: str, image: str) -> float:
    def is_right(said: str, true: str) -> bool | float:
        if is_science_choice(image):
            return said == true
        if "Which states" not in question:
            return true in said
        wanted = set(true.split(","))  # each item keeps the space after its comma, so their order counts
        return len(wanted & set(said.split(","))) / len(wanted)

    return _unless_unanswerable(is_right)(prediction, references)


OFFICIAL_SCORERS: dict[str, Scorer] = {
    "exact": _against_first(lambda said, true: said.upper() == true.upper()),
    "coin_scienceqa": _against_first(_scienceqa),
    "coin_textvqa": _textvqa,
    "coin_imagenet": _against_first(lambda said, true: said in true or true in said),
    "coin_gqa": _against_first(lambda said, true: said.rstrip(".").lower() == true),
    "coin_ocrvqa": _unless_unanswerable(str.__eq__),
    "coin_grounding": _against_first(_grounding),
    "dcl_rs_ad": _unless_unanswerable(_sensing_and_driving),
    "dcl_med": _unless_unanswerable(str.__contains__),
    "dcl_fin": _unless_unanswerable(lambda said, true: said.replace(" ", "").replace(".", "") == true),
}
