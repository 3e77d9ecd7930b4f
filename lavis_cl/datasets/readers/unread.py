"""Fields of a user's file that are not read, although their names suggest that they should be."""

import re
from collections.abc import Collection, Iterator

from lavis_cl.datasets.readers.cells import is_blank
from lavis_cl.datasets.readers.rows import Row

_CHOICES = re.compile(r"((answer|multiple)_)?(choices?|options?|candidates)(_?(\d+|[a-h]))?")
_ADVICE = {
    r"(answers?|labels?)_?\d+|(direct|gt|correct|other|all|alt|alternative|multiple_choice)_answers?|labels?": (
        "Answers are read from 'answer' or 'answers'."
    ),
    r"images|(image|img)_?\d+": "A question has one image, in 'image'.",
    r"questions|question_?\d+|hint|context": "Only 'question' is shown, unless the key 'fields' names a context.",
    r"qid|q_id|questionid": "If it holds the questions' ids, call it 'question_id'.",
}


class UnreadFields:
    """Is shown the rows of one file in turn."""

    def __init__(self, read: Collection[str] = ()) -> None:
        """`read` are further fields that this file's settings do read."""
        self._judged = set(read)
        self._split: object = None

    def remarks(self, row: Row) -> Iterator[str]:
        given = [name for name, value in row.fields.items() if not is_blank(value) and value != []]
        if "answer" in given and "answers" in given:
            yield "the field 'answer' is ignored where 'answers' is given."
        if "task" in given and "tasks" in given:
            yield "the field 'tasks' is ignored where 'task' is given."
        if "split" in given:
            self._split = self._split or row.fields["split"]
            if row.fields["split"] != self._split:
                yield "the field 'split' has several values, and is ignored. Give each split a file of its own."
        for name in (name for name in given if name not in self._judged):
            self._judged.add(name)
            if _CHOICES.fullmatch(name) or (name == "a" and "b" in given):
                yield (
                    f"the field '{name}' is ignored. The model never sees the choices, and an answer that is an index "
                    "or a letter is learned and scored as that very text. For a task's files, set multiple_choice=true."
                )
            elif advice := next((text for like, text in _ADVICE.items() if re.fullmatch(like, name)), None):
                yield f"the field '{name}' is ignored. {advice}"
