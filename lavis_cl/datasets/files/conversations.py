"""The formats of chat data. Each is a short translation into a list of messages, which then become turns.

These formats are recognised with no setting:

- LLaVA's `conversations`, and Qwen-VL's, with the image between `<img>` and `</img>`.
- `messages`, each with a `role` and a `content`, as in OpenAI's interface, LLaMA-Factory and ms-swift.
- TRL's `prompt` and `completion`, of which only the completion is learned.
- Alpaca's `instruction`, `input`, `output` and `history`, and ms-swift's `query`, `response` and `history`.
- The Cauldron's `images` and `texts`.
- LLaVA's test files, with `question_id`, `text` and `answer`, and VLMEvalKit's TSV.

An answer that is marked with `"loss": false` or `"weight": 0` is context, and is not learned. A conversation's images
go before its first question. In a test file each turn is scored by itself, after the earlier turns with their true
answers.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from lavis_cl.datasets.conversation import Turn
from lavis_cl.datasets.files.rows import Row, is_blank, list_in_cell
from lavis_cl.datasets.limits import MAX_TURNS
from lavis_cl.errors import UserError, error_context

Message = dict[str, Any]  # with a role and a content, under these names or LLaVA's
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_LOSS_MARKS = ("loss", "weight", "train", "loss_scale")
# Of a message's other keys, those that are no mere notes.
_UNUSABLE_KEY = re.compile("image|video|audio|system|tool|function|reasoning|thinking|loss|mask|train|weight")
_PLACEHOLDER = re.compile(
    r"<image>|<image[ _]\d+>|<\|image(?:_\d+)?\|>|<start_of_image>|(?:<Img>)?<ImageHere>(?:</Img>)?"
    r"|(?:<\|vision_start\|>)?<\|image_pad\|>(?:<\|vision_end\|>)?"
)
_QWEN_IMAGE = re.compile(r"(?:Picture \d+: ?)?<img>([^<>]+)</img>")


@dataclass(frozen=True)
class Conversation:
    system: str
    turns: list[Turn]  # the last answer is empty if the file gives none
    images: list[Any]  # those that its messages name or hold
    shows_image: bool  # whether it has a place for one
    shows_again: bool  # whether a later turn has a place too


def conversation_in(row: Row, image_count: int = 1) -> Conversation | None:
    """`None` for a plain row, with a question and its answers."""
    if not is_blank(row.fields.get("question")):
        return None
    for key, translate in _FORMATS.items():
        if not is_blank(row.fields.get(key)):
            return _conversation(row, translate(row, key), image_count)
    return None


def without_images(text: str, image_count: int = 1) -> tuple[str, list[str], bool]:
    """The text alone, the files that Qwen-VL's tags name, and whether it had a place for an image.

    The backbone puts the image before the text, wherever the place was.
    """
    marked = _QWEN_IMAGE.sub("<image>", text)
    if not _PLACEHOLDER.search(marked):
        return text.strip(), [], False
    if image_count > 1:
        has_place = any(not _number_in(place) for place in _PLACEHOLDER.findall(marked))
        return _with_numbers(marked, image_count), _QWEN_IMAGE.findall(text), has_place
    parts = (part.strip() for part in _PLACEHOLDER.split(marked))
    return "\n".join(part for part in parts if part), _QWEN_IMAGE.findall(text), True


def _number_in(place: str) -> str:
    return re.sub(r"\D", "", place)


def _with_numbers(text: str, image_count: int) -> str:
    """Where the text may refer to one of several images, it keeps a mark such as `<image 2>`, as MMMU's has."""
    numbers = [_number_in(place) for place in _PLACEHOLDER.findall(text)]
    parts, unnumbered = [part.strip() for part in _PLACEHOLDER.split(text)], numbers.count("")
    is_apart = not any(parts[:-1]) or not any(parts[1:])
    if is_apart and not any(numbers) and unnumbered in (1, image_count):
        return "".join(parts)
    if unnumbered not in (0, image_count):
        raise UserError(f"the question has {image_count} images, and its text has places for {unnumbered}")
    for number in filter(None, numbers):
        if not 1 <= int(number[:9]) <= image_count:
            raise UserError(f"the text refers to image {number[:9]}, and the images are numbered 1 to {image_count}")
    following = count(1)
    return _PLACEHOLDER.sub(lambda place: f"<image {_number_in(place[0]) or next(following)}>", text).strip()


def _objects(row: Row, key: str) -> list[Any]:
    """A table's cell holds the list as JSON."""
    value = row.fields[key]
    items = list_in_cell(value) if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise UserError(f"{row.where}: '{key}' must be a list of turns")
    return items


def _pair(question: Any, answer: Any) -> list[Message]:
    asked = [{"role": "user", "content": question}]
    return asked if answer is None else [*asked, {"role": "assistant", "content": answer}]


def _from_pairs(row: Row, key: str) -> list[Message]:
    """The Cauldron's `texts`, and ms-swift's `conversation`."""
    items = _objects(row, key)
    if "assistant" not in items[0]:
        return items
    # Each message keeps the pair's other keys, which may say that it is not learned.
    return [item | said for item in items for said in _pair(item.get("user", item.get("human")), item.get("assistant"))]


def _from_prompt(row: Row, key: str) -> list[Message]:
    """TRL learns the completion alone."""
    answer_key = "response" if is_blank(row.fields.get("completion")) else "completion"
    prompt = [message | {"loss": False} for message in _said(row, key, "user")]
    return _history(row) + prompt + _said(row, answer_key, "assistant")


def _said(row: Row, key: str, role: str) -> list[Message]:
    """The field holds either messages, or the text of one."""
    value = row.fields.get(key)
    if is_blank(value):
        return []
    if isinstance(value, list) or re.match(r'\s*\[\s*{.*"(role|from)"', str(value).replace("'", '"'), re.DOTALL):
        return _objects(row, key)
    return [{"role": role, "content": value}]


def _history(row: Row) -> list[Message]:
    pairs = [] if is_blank(row.fields.get("history")) else row.fields["history"]
    pairs = list_in_cell(pairs) if isinstance(pairs, str) else pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"{row.where}: 'history' must be a list of pairs, each a question and its answer")
    return [message for pair in pairs for message in _pair(*pair)]


def _from_query(row: Row, key: str) -> list[Message]:
    """ms-swift's."""
    return _history(row) + _pair(row.fields[key], row.fields.get("response"))


def _from_alpaca(row: Row, key: str) -> list[Message]:
    """As LLaMA-Factory reads it."""
    parts = [row.fields[name] for name in (key, "input") if not is_blank(row.fields.get(name))]
    return _history(row) + _pair([{"type": "text", "text": part} for part in parts], row.fields.get("output"))


# By the field that tells the format. The first two are LLaVA's, LLaMA-Factory's, ms-swift's and Qwen-VL's.
_FORMATS: dict[str, Callable[[Row, str], list[Message]]] = {
    "conversations": _from_pairs,
    "messages": _objects,
    "conversation": _from_pairs,
    "texts": _from_pairs,
    "prompt": _from_prompt,
    "query": _from_query,
    "instruction": _from_alpaca,
}


def _conversation(row: Row, messages: list[Message], image_count: int) -> Conversation:
    if len(messages) > 2 * MAX_TURNS + 1:
        raise UserError(f"{row.where}: it has {len(messages) // 2:,} turns, and the limit is {MAX_TURNS:,}")
    system, images, shows_image, shows_again = "", list[Any](), False, False
    if messages and _role(row, messages[0]) == "system":
        (system, images, shows_image), messages = _content(row, messages[0], image_count), messages[1:]
    roles = [_role(row, message) for message in messages]
    if not roles or set(roles[::2]) != {"user"} or not set(roles[1::2]) <= {"assistant"}:
        raise UserError(f"{row.where}: the turns must alternate between a question and an answer")
    turns = []
    for number, message in enumerate(messages[::2]):
        question, own, has_place = _content(row, message, image_count)
        if has_place and number:
            if not shows_image or image_count > 1:
                raise UserError(f"{row.where}: the image must come with the first question, and here it comes later")
            shows_again = True
        images, shows_image = images + own, shows_image or has_place
        turns.append(Turn(question, *_answer(row, messages[2 * number + 1 : 2 * number + 2])))
    return Conversation(system, turns, images, shows_image, shows_again)


def _role(row: Row, message: Message) -> str:
    role = str(message.get("from", message.get("role"))).strip().casefold()
    if role not in _ROLES:
        raise UserError(f"{row.where}: a turn must be from user or assistant (or human or gpt), not from '{role[:40]}'")
    return _ROLES[role]


def _answer(row: Row, messages: list[Message]) -> tuple[str, bool]:
    """Of the one message, if there is any: its text, and whether it is learned."""
    if not messages:
        return "", True
    (message,) = messages
    marks = {key: str(message[key]).lower() for key in _LOSS_MARKS if message.get(key) is not None}
    for key, mark in marks.items():
        if mark not in ("true", "1", "1.0", "false", "0", "0.0"):
            raise UserError(f"{row.where}: an answer has the {key} {mark[:20]}; it can be learned (1) or not (0)")
    parts = list(_parts(row, message))
    if not all(isinstance(part, str) for part in parts):
        raise UserError(f"{row.where}: an answer must be text, and this holds an image")
    return "\n".join(parts).strip(), not set(marks.values()) & {"false", "0", "0.0"}


def _content(row: Row, message: Message, image_count: int) -> tuple[str, list[Any], bool]:
    """As `without_images`."""
    parts = list(_parts(row, message))
    marked = "\n".join(part if isinstance(part, str) else "<image>" for part in parts)
    with error_context(row.where):
        text, images, has_place = without_images(marked, image_count)
    return text, images + [image for part in parts if isinstance(part, list) for image in part], has_place


def _parts(row: Row, message: Message) -> Iterator[Any]:
    """Texts, and for each image a list: with the image, or empty if another field holds it."""
    for key, value in message.items():
        if key not in _LOSS_MARKS and _UNUSABLE_KEY.search(str(key)) and not is_blank(value):
            raise UserError(
                f"{row.where}: a turn has '{key}', which cannot be used; take it out. The image goes in the record's "
                "'image', and an answer that is not to be learned has 'loss': false"
            )
    content = message.get("value", message.get("content"))
    for part in content if isinstance(content, list) else [content]:
        part = part if isinstance(part, dict) else {"text": part}
        given = [key for key, value in part.items() if not is_blank(value)]
        if "text" in given and {"image", "image_url"} & set(given):
            raise UserError(f"{row.where}: one part of a turn has both text and an image; give each a part of its own")
        kind = part.get("type") or next(iter(given or part), None)  # Qwen's parts have no type
        values = [part[key] for key in (kind, "value", "path", "url", "image", "bytes") if part.get(key) is not None]
        if kind in ("image", "image_url"):
            yield [value.get("url", value) if isinstance(value, dict) else value for value in values[:1]]
        elif kind == "text" and values and isinstance(values[0], str):
            yield _checked(row, values[0])
        elif kind == "text":
            raise UserError(f"{row.where}: a turn has no text")
        else:
            raise UserError(f"{row.where}: a turn can hold text and an image, and this holds '{str(kind)[:40]}'")


def _checked(row: Row, text: str) -> str:
    if found := re.search("<(video|audio)>", text):
        raise UserError(f"{row.where}: the text has {found[0]}, and videos and sound are not read")
    found = re.search("<(bbox|ref-object)>", text)
    if found and not is_blank(row.fields.get("objects")):
        raise UserError(
            f"{row.where}: {found[0]} stands for an entry of 'objects', which each model writes in its own way; put "
            "the names and the boxes into the text"
        )
    return text
