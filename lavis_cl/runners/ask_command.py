"""`lavis-cl ask`: from its flags to the lines that it prints. The input is checked before the model is loaded."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lavis_cl.datasets.images import check_image_file
from lavis_cl.datasets.readers.own import read_questions
from lavis_cl.errors import UserError, located
from lavis_cl.runners.asking import TrainedModel


@dataclass
class Request:
    """One of `question`, `questions` and `write_as` is given."""

    image: Path | None
    question: str | None
    questions: Path | None
    write_as: str | None
    details: bool
    count: int
    encoding: str | None


def ask(run: Path, request: Request, options: Sequence[str]) -> Iterator[str]:
    if request.image:
        check_image_file(request.image)
    if request.questions:
        rows = read_questions(request.questions, request.image, request.encoding)
    elif not request.image:
        raise UserError("--image is needed, unless a file of --questions names the images")
    elif request.write_as is not None:
        if not (written := TrainedModel(run, options).write_questions(request.image, request.write_as, request.count)):
            raise UserError(f"the expert of '{request.write_as}' wrote no usable question about {request.image}")
        yield from written
        return
    else:
        rows = [("--question", request.image, request.question or "")]
    model, pairs = TrainedModel(run, options), [(image, question) for _, image, question in rows]
    for where, _, question in rows:  # before any answer is printed
        with located(where):
            model._checked(question)
    for (image, question), reply in zip(pairs, model.ask_each(pairs), strict=True):
        fields = asdict(reply) if request.details else {"answer": reply.answer}
        line = json.dumps({"image": str(image), "question": question} | fields, ensure_ascii=False)
        yield line if request.questions or request.details else reply.answer
