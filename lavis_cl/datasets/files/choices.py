"""Multiple choice: how the options are shown, and which of them a file's answers mean.

The options are a list in `choices` or `options`, a cell such as `kettle|mug`, or the columns `A`, `B` and so on. They
are shown as lettered lines, and the model learns the letter. The file's answer may be the letter, the index or the
text. If all the answers together can be read in two ways, the run asks for `answer_format`.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase

from lavis_cl.datasets.files.rows import Row, is_blank, list_in, text_in
from lavis_cl.errors import UserError
from lavis_cl.metrics.free_form import matching

INSTRUCTION = "Answer with the option's letter from the given choices directly."
FORMATS = ("letter", "text", "index0", "index1")
# An answer cannot be read until all the others are known: `2` may be an option's text, or either index.
Readings = dict[str, int]  # the option that it means, in each format that it could have


def options_in(row: Row) -> list[str]:
    """Empty if the row has none."""
    key = next((key for key in ("choices", "options") if not is_blank(row.fields.get(key))), None)
    if key and isinstance(row.fields[key], dict):  # by letter
        return options_in(Row(row.where, row.fields[key])) or [text_in(row, key)]
    if key:
        return list_in(row, key)
    columns = list(takewhile(row.fields.__contains__, ascii_lowercase))
    given = [number for number, letter in enumerate(columns, 1) if not is_blank(row.fields[letter])]
    return [text_in(row, letter) for letter in columns[: given[-1]]] if given and len(columns) > 1 else []


def without_labels(options: Sequence[str], answer: str) -> Sequence[str]:
    """`A. cat` is `cat`, unless the answer shows that the letter is a part of the text, as in `C. elegans`."""
    labelled = [re.fullmatch(rf"\(?{a}[.):] ?(.+)", text) for a, text in zip(ascii_uppercase, options, strict=False)]
    return [match[1] for match in labelled if match] if all(labelled) and answer not in options else options


def shown(question: str, options: Sequence[str]) -> str:
    listed = (f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))
    return "\n".join([question, *listed])


def readings_of(answer: str, options: Sequence[str], where: str) -> Readings:
    """Empty if it names none of the options."""
    letter, same = re.fullmatch(r"\(?([A-Za-z])[.)]?", answer), matching(answer, options)
    labelled = re.fullmatch(r"\(?([A-Z])[.):] ?(.+)", answer)
    if not same and labelled and ascii_uppercase.index(labelled[1]) in matching(labelled[2], options):
        letter = labelled
    if len({options[index] for index in same}) > 1:
        raise UserError(f"{where}: the answer {answer!r} fits several options; spell it as one of them")
    readings = {"text": same[0]} if same else {}
    if letter:
        readings["letter"] = ascii_uppercase.index(letter[1].upper())
    if re.fullmatch(r"\d{1,2}(\.0)?", answer):
        readings |= {"index0": int(float(answer)), "index1": int(float(answer)) - 1}
    return {name: index for name, index in readings.items() if 0 <= index < len(options)}


def common_formats(answers: Sequence[Readings]) -> list[str]:
    return [name for name in FORMATS if all(name in readings for readings in answers)]


def letter_of(readings: Readings, formats: Sequence[str]) -> str | None:
    """`None` if it is in none of the formats, or names different options in them.

    Where no one format fits the whole data set, letters and texts can still be told apart one by one.
    """
    found = {name: readings[name] for name in formats or FORMATS if name in readings}
    if len(set(found.values())) != 1 or (not formats and found.keys() & {"index0", "index1"}):
        return None
    return ascii_uppercase[min(found.values())]
