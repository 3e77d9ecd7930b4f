"""The body of a request to `/v1/chat/completions` -> a `Chat`.

`/v1/models` lists the models' names, and `/v1/chat/completions` takes these parameters:

- `messages` holds any system prompt, and then turns that end with `user`. One message may hold images, each as a
  `data:` address. Only Hugging Face models take earlier turns, no image or several.
- `max_tokens`, or `max_completion_tokens`, defaults to the limit with which the run was scored, or to 256 when a
  Hugging Face model answers as `bare`.
- `temperature` 0, the default, decodes as the run did. A higher value samples, and `seed` makes that repeatable.
- `stream` sends the words as they are written. They come in one piece if the request shares its batch or is decoded
  with beams, if the run has disjoint answers, or if the limit on tokens depends on an expert that is yet to be chosen.

Any other parameter that would change an answer, such as `stop` or `tools`, is refused. Further keys inside a message,
such as an image's `detail`, are ignored. A reply has OpenAI's fields, and also `expert`, `confidence` and `declined`.
Its `finish_reason` is `length` if the answer was cut off.
"""

import base64
import io
import re
from collections.abc import Sequence
from itertools import count, groupby
from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from lavis_cl.datasets.conversation import QuestionInContext, Turn
from lavis_cl.datasets.limits import MAX_CONVERSATION_CHARACTERS, MAX_TEXT_CHARACTERS, MAX_TURNS
from lavis_cl.errors import unknown
from lavis_cl.serving import limits
from lavis_cl.serving.chat import Chat, Refusal

# OpenAI's parameters that we do not have, with the values at which they ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "stop": [[]],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
}
_NOTES = ("user", "metadata", "store")  # which never change an answer


class _Address(BaseModel):
    url: str


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _Address


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]], Field(max_length=100)]

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(part.image_url.url for part in self.content if isinstance(part, _ImagePart))

    @property
    def text(self) -> str:
        """Images go before the text. Where several stand amid it, each leaves a mark, as in a file of questions."""
        parts, numbers = [part for part in self.content if isinstance(part, _ImagePart) or part.text], count(1)
        if len(self.addresses) < 2 or len([*groupby(parts, type)]) <= 2:
            parts = [part for part in parts if isinstance(part, _TextPart)]
        return "\n".join(part.text if isinstance(part, _TextPart) else f"<image {next(numbers)}>" for part in parts)


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel, extra="allow"):
    model: str
    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_TURNS)]
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None  # the newer name
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


def _invalid(param: str | None, message: str) -> Refusal:
    return Refusal(400, "invalid_request", message, param)


def parse_request(body: bytes) -> ChatRequest:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        param = ".".join(map(str, fault["loc"]))
        raise _invalid(param or None, f"{param or 'the body'}: {fault['msg'][:300]}") from None
    for key, value in (request.model_extra or {}).items():
        if key not in _NOTES and value not in _NEUTRAL.get(key, ()):
            raise _invalid(key[:100], f"this server does not support '{key[:100]}'; leave it out")
    if request.temperature > 0 and request.top_p < 1:
        raise _invalid("top_p", "this server samples from all tokens; leave out 'top_p'")
    return request


def chat_of(request: ChatRequest, models: Sequence[str]) -> Chat:
    if request.model not in models:
        raise Refusal(404, "model_not_found", str(unknown("model", request.model[:100], models)), "model")
    return Chat(
        model=request.model,
        question=_question(request.messages),
        images=_images(request.messages),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        temperature=request.temperature,
        seed=request.seed if request.temperature > 0 else None,
        streams=request.stream,
    )


def _question(messages: Sequence[_Message]) -> QuestionInContext:
    lengths = [len(message.text) for message in messages]
    if max(lengths) > MAX_TEXT_CHARACTERS or sum(lengths) > MAX_CONVERSATION_CHARACTERS:
        raise _invalid(
            "messages",
            f"a message may have {MAX_TEXT_CHARACTERS:,} characters, and all together {MAX_CONVERSATION_CHARACTERS:,}",
        )
    first = next((index for index, message in enumerate(messages) if message.role == "user"), 0)
    opening, turns = messages[:first], messages[first:]
    wanted = ["user", "assistant"] * (len(turns) // 2) + ["user"]
    if [message.role for message in turns] != wanted or any(message.role == "assistant" for message in opening):
        raise _invalid("messages", "after any system prompt, the roles must alternate, and begin and end with 'user'")
    *earlier, last = [message.text for message in turns]
    if not last.strip():
        raise _invalid("messages", "the last message has no text")
    history = tuple(Turn(*pair) for pair in zip(earlier[::2], earlier[1::2], strict=True))
    return QuestionInContext(last, "\n".join(message.text for message in opening), history)


def _images(messages: Sequence[_Message]) -> tuple[bytes, ...]:
    """A client may send the same images again with each question."""
    given = {message.addresses for message in messages if message.addresses}
    if len(given) > 1:
        raise _invalid("messages", "the images of a conversation must all come in one message")
    images = tuple(_decoded(address) for addresses in given for address in addresses)
    _check_sizes(images)
    return images


def _decoded(address: str) -> bytes:
    head, _, encoded = address.partition(",")
    if not re.fullmatch("data:.*;base64", head):
        raise _invalid("messages", "send the image as data:image/jpeg;base64,...; the server fetches no URL or file")
    try:
        return base64.b64decode(encoded)
    except ValueError:
        raise _invalid("messages", "the image's address is not valid base64") from None


def _check_sizes(images: Sequence[bytes]) -> None:
    """From the files' headers alone, so that a refusal costs nothing."""
    too_large = Refusal(
        413,
        "image_too_large",
        f"an image may have {limits.MAX_PIXELS:,} pixels, {limits.MAX_SIDE:,} on a side, and one side "
        f"{limits.MAX_ASPECT_RATIO} times as long as the other. Several images share that room",
        "messages",
    )
    try:
        sizes = [sorted(Image.open(io.BytesIO(data), formats=limits.IMAGE_FORMATS).size) for data in images]
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError):
        raise _invalid("messages", f"the image is none of {', '.join(limits.IMAGE_FORMATS)}") from None
    pixels, as_squares = sum(short * long for short, long in sizes), sum(long**2 for _, long in sizes)
    is_thin = any(long > limits.MAX_ASPECT_RATIO * short for short, long in sizes)
    if pixels > limits.MAX_PIXELS or as_squares > limits.MAX_SIDE**2 or is_thin:
        raise too_large
