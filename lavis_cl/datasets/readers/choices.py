"""Multiple choice: how the options are shown, and which of them a file's answers mean."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase

from lavis_cl.datasets.limits import MAX_CHOICES
from lavis_cl.datasets.readers.cells import is_blank, list_of, text_of
from lavis_cl.datasets.readers.rows import Row
from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError
from lavis_cl.metrics.free_form import matching

INSTRUCTION = "Answer with the option's letter from the given choices directly."
FORMATS = ("letter", "text", "index0", "index1")


@dataclass
class Unsettled:
    """A question whose answer cannot be read until all the others are known: `2` may be a text, or either index."""

    where: str
    record: Record
    readings: dict[str, int]  # the option that the answer means, in each format that it could have

    @classmethod
    def of(cls, row: Row, record: Record) -> "Unsettled":
        options, (answer, *others) = _options(row), record.answers
        if others:
            raise UserError(f"{row.where}: a multiple choice has one right answer, in 'answer'")
        letter, same = re.fullmatch(r"\(?([A-Za-z])[.)]?", answer), matching(answer, options)
        labelled = re.fullmatch(r"\(?([A-Z])[.):] ?(.+)", answer)
        if not same and labelled and ascii_uppercase.index(labelled[1]) in matching(labelled[2], options):
            letter = labelled
        if len({options[index] for index in same}) > 1:
            raise UserError(f"{row.where}: the answer {answer!r} fits several options; spell it as one of them")
        readings = {"text": same[0]} if same else {}
        if letter:
            readings["letter"] = ascii_uppercase.index(letter[1].upper())
        if re.fullmatch(r"\d{1,2}(\.0)?", answer):
            readings |= {"index0": int(float(answer)), "index1": int(float(answer)) - 1}
        if not (readings := {name: index for name, index in readings.items() if 0 <= index < len(options)}):
            raise UserError(
                f"{row.where}: the answer {answer!r} is no letter, index or text of its {len(options)} options"
            )
        listed = (f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))
        instruction = INSTRUCTION if record.instruction is None else record.instruction
        shown = replace(record, question="\n".join([record.question, *listed]), instruction=instruction)
        return cls(row.where, shown, readings)


def _options(row: Row) -> Sequence[str]:
    key = next((key for key in ("choices", "options") if not is_blank(row.fields.get(key))), None)
    if key and isinstance(by_letter := row.fields[key], dict):
        row, key = Row(row.where, {str(name).casefold(): text for name, text in by_letter.items()}), None
    if key:
        options = list_of(row, key)
    else:  # a column for each
        given = [letter for letter in ascii_uppercase.lower() if not is_blank(row.fields.get(letter))]
        options = tuple(text_of(row, letter) for letter in ascii_uppercase.lower()[: len(given)])
    if not 2 <= len(options) <= MAX_CHOICES or not all(options):
        raise UserError(f"{row.where}: 'choices' or 'options' must list from 2 to {MAX_CHOICES} options, none blank")
    labelled = [re.fullmatch(rf"\(?{a}[.):] ?(.+)", text) for a, text in zip(ascii_uppercase, options, strict=False)]
    return [match[1] for match in labelled if match] if all(labelled) else options


def settle(questions: Sequence[Unsettled], answer_format: str | None, key: str) -> list[Record]:
    """With each answer as its option's letter. `key` is the setting that `answer_format` comes from."""
    formats = [answer_format] if answer_format else [f for f in FORMATS if all(f in q.readings for q in questions)]
    records = []
    for question in questions:
        # Where no one format fits the whole data set, letters and texts can still be told apart one by one.
        found = {name: question.readings[name] for name in formats or FORMATS if name in question.readings}
        answer = f"{question.where}: the answer {question.record.target!r}"
        if not found:
            raise UserError(f"{answer} does not fit {key}={answer_format}")
        if len(set(found.values())) > 1 or (not formats and found.keys() & {"index0", "index1"}):
            raise UserError(
                f"{answer} can be read in several ways, and the other answers do not tell which; set {key} to letter, "
                "text, index0 (the first option is 0) or index1 (it is 1)"
            )
        records.append(replace(question.record, answers=(ascii_uppercase[min(found.values())],)))
    return records
