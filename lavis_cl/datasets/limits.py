"""The most that one record may hold. A record that has more is refused before training."""

from lavis_cl.datasets.records import Record
from lavis_cl.errors import UserError

MAX_PIXELS = 250_000_000  # Pixels of an image. That is more than a 200-megapixel phone's photo has.
MAX_IMAGE_BYTES = 500_000_000  # Bytes of an image's file.
MAX_IMAGES = 32  # Images of one question.
MAX_TEXT_CHARACTERS = 10_000  # Characters of a question, an answer, an id or a name.
MAX_ANSWERS = 1000  # Answers to one question.
MAX_TURNS = 1000  # Turns of a conversation.
MAX_CONVERSATION_CHARACTERS = 100_000  # Characters of its other turns, which are stored with each scored turn.
MAX_CHOICES = 26  # Options of a multiple choice.


def check_text(text: str, what: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise UserError(f"{what} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}")


def check_record(record: Record, where: str = "") -> None:
    where = where or f"question {record.id[:100]}"
    if len(record.answers) > MAX_ANSWERS:
        raise UserError(f"{where}: it has {len(record.answers):,} answers, and the limit is {MAX_ANSWERS:,}")
    turns = (*record.history, *record.follow_ups)
    if len(turns) >= MAX_TURNS:
        raise UserError(f"{where}: it has {len(turns) + 1:,} turns, and the limit is {MAX_TURNS:,}")
    others = [text for turn in turns for text in (turn.question, turn.answer)]
    if sum(map(len, others)) > MAX_CONVERSATION_CHARACTERS:
        raise UserError(f"{where}: its turns have more than the limit of {MAX_CONVERSATION_CHARACTERS:,} characters")
    longest = max(
        (record.id, record.image, record.question, record.task, record.system, *record.answers, *others), key=len
    )
    if len(longest) > MAX_TEXT_CHARACTERS:
        check_text(longest, f"{where}: the text that begins {longest[:30]!r}")
