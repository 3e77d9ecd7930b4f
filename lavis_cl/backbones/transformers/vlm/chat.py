"""A model's chat template and tokenizer: the tokens that follow the image, for a prompt and for an answer."""

import re
from itertools import pairwise
from typing import Any

from PIL import Image

from lavis_cl.backbones.transformers.vlm.loading import Undrivable

_PROMPT, _ANSWER = "PromptOfTheUser", "AnswerOfTheModel"


def conversation(image: Image.Image | None, prompt: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}]


class Chat:
    """The template is filled in once, and cut where the texts go:

    ... image | before | prompt | after | lead | answer | end token ...
    """

    def __init__(self, processor: Any, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = processor.tokenizer, max_tokens
        self._image = str(processor.image_token)
        self.image_id: int = self._tokenizer.convert_tokens_to_ids(self._image)
        added = self._tokenizer.added_tokens_decoder.values()
        control = {self._image, *(token.content for token in added if token.special or token.content[0] == "<")}
        self._control = re.compile(f"(?=({'|'.join(map(re.escape, sorted(control, key=len, reverse=True)))}))")

        turns = conversation(None, _PROMPT)
        asked = processor.apply_chat_template(turns, add_generation_prompt=True)
        self._before, has_prompt, self._after = asked.partition(self._image)[2].partition(_PROMPT)
        if not has_prompt:
            raise Undrivable("its chat template does not put the image before the question")
        reply = {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]}
        start, _, rest = processor.apply_chat_template([*turns, reply]).partition(_ANSWER)
        self._lead = start.removeprefix(asked) if start.startswith(asked) else ""
        if start.strip() != asked.strip():
            raise Undrivable("its chat template puts text before an answer, as for a model that thinks first")
        end = self._control.search(rest)  # LLaVA's template has none
        self.end_id: int = self._tokenizer.convert_tokens_to_ids(end[1] if end else self._tokenizer.eos_token)
        self._after_ids = self._ids(self._after)

    def text_ids(self, text: str) -> list[int]:
        return self._typed("", text, "")

    def prompt_ids(self, prompt: str) -> list[int]:
        """From the image to where the model starts to write."""
        return self._typed(self._before, prompt, self._after)

    def answer_ids(self, answer: str) -> list[int]:
        """As they come in a whole conversation, where a token can depend on what stands before it."""
        answer, known = self.cut(answer.strip()), len(self._after_ids)
        lead = self._lead if answer else ""
        ids = self._typed(self._after + lead, answer, "")
        return [*(ids[known:] if ids[:known] == self._after_ids else self._typed(lead, answer, "")), self.end_id]

    def is_cut(self, text: str) -> bool:
        return len(text.encode()) >= self._max_tokens and len(self.text_ids(text)) > self._max_tokens

    def cut(self, text: str) -> str:
        """The user's text is cut, and never the template around it."""
        return self._tokenizer.decode(self.text_ids(text)[: self._max_tokens]) if self.is_cut(text) else text

    def _typed(self, before: str, text: str, after: str) -> list[int]:
        """Where `text` spells a control token, its first character is tokenised apart from the rest."""
        cuts = [len(before) + match.start() + 1 for match in self._control.finditer(text)]
        whole = before + text + after
        return [id for start, stop in pairwise([0, *cuts, len(whole)]) for id in self._ids(whole[start:stop])]

    def _ids(self, text: str) -> list[int]:
        """As after the image. At the very start of a text, some tokenizers would add a space."""
        return self._tokenizer.encode(self._image + text, add_special_tokens=False, verbose=False)[1:]
