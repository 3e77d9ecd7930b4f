"""The backbone seam: one frozen vision-language model that knows nothing about tasks.

pixels --encode_images--> features --encode_prompts--> Encoded --decode(targets)--> TokenLogits
                                                               \\-generate--------> Generation
"""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lavis_cl.backbones.adapters import Adapters, Branches, LoraSettings
from lavis_cl.backbones.features import Features, OwnProcessor
from lavis_cl.backbones.lengths import UNBOUNDED_TEXT_TOKENS, Cuts, positions_of
from lavis_cl.backbones.sampling import by_row
from lavis_cl.backbones.uploads import upload, upload_mask
from lavis_cl.backbones.watching import Watcher, watched
from lavis_cl.config.roles import BINDING, RECORDED, SCORING
from lavis_cl.config.settings import NOT_NEGATIVE, POSITIVE, one_of, require
from lavis_cl.datasets.conversation import Question, Target, in_context, text_of
from lavis_cl.errors import UserError, unknown
from lavis_cl.metrics.answers import plain_text

LAVIS_WORDS = 50  # the most that LAVIS keeps of a question


def _lavis_words(question: str) -> list[str]:
    return re.sub(r'[.!"()*#:;~]', "", question.lower()).rstrip(" ").split(" ")


def clean_as_lavis(question: str) -> str:
    """As LAVIS feeds its VQA models: lower case, less punctuation, and 50 words at most. It turns "2.5" into "25"."""
    return " ".join(_lavis_words(question)[:LAVIS_WORDS])


def _in_one_text(question: Question) -> str:
    """For a model that has no chat template."""
    question = in_context(question)
    text = f"{question.system}\n{question.text}" if question.system else question.text
    return f"{text} {question.instruction}" if question.instruction else text


_CLEANINGS: dict[str, Callable[[str], str]] = {"lavis": clean_as_lavis, "lowercase": str.lower, "none": str}


@dataclass
class Decoding:
    num_beams: Annotated[int, POSITIVE] = 5
    """The number of beams, where 1 decodes greedily."""
    length_penalty: float = -1.0
    """The length penalty of beam search, whose lower values favour shorter texts."""
    max_new_tokens: Annotated[int, POSITIVE] = 10
    """The most tokens that the model writes."""
    temperature: Annotated[float, NOT_NEGATIVE] = 0.0
    """The temperature at which tokens are sampled, where 0 takes the likeliest. Sampling needs one beam."""

    def __post_init__(self) -> None:
        require(self.temperature == 0 or self.num_beams == 1, "temperature above 0 needs num_beams=1")

    def options(self) -> dict[str, Any]:
        """For transformers' `generate`."""
        options: dict[str, Any] = {"num_beams": self.num_beams, "max_new_tokens": self.max_new_tokens}
        if self.temperature > 0:
            options |= {"do_sample": True, "temperature": self.temperature, "top_k": 0}
        elif self.num_beams > 1:
            options["length_penalty"] = self.length_penalty
        return options


@dataclass
class BackboneSettings:
    note: Annotated[str, RECORDED] = ""
    """What a reader of the numbers must know about these weights."""
    image_size: Annotated[int, BINDING, POSITIVE] = 224
    """The side of the resized image, in pixels."""
    max_text_tokens: Annotated[int | None, SCORING, POSITIVE] = None
    """The most tokens in a prompt or a target, and by default as many as the model can read: 512 on BLIP, 2,048 with
    T5, and otherwise about half of its positions."""
    prompt: Annotated[str, BINDING] = "Question: {question} Short answer:"
    """The text around each question, in training and in testing."""
    question_cleaning: Annotated[str, BINDING, one_of(*_CLEANINGS)] = "none"
    """Whether a question stays as it is, is put in lower case, or is cleaned as LAVIS does. LAVIS also removes most
    punctuation, even from 2.5, and keeps 50 words."""
    decoding: Annotated[Decoding, SCORING] = field(default_factory=Decoding)
    """How answers are written."""
    lora: LoraSettings = field(default_factory=LoraSettings)
    """The adapters' shape."""

    def __post_init__(self) -> None:
        require("{question}" in self.prompt, "prompt must contain {question}")
        require(self.decoding.temperature == 0, "decoding.temperature must be 0: answers are never sampled")

    def check_sizes(self, **known: Collection[str]) -> None:
        """For subclasses with a `vit_config` and the like, whose unknown keys LAVIS would ignore or trip over."""
        for section, keys in known.items():
            for key in getattr(self, section).keys() - keys:
                raise unknown("key", key, keys, prefix=f"model.{section}.")

    def check_patches(self, vit_config: Mapping[str, Any]) -> None:
        """Or the image's right and lower edges would be dropped."""
        if self.image_size % (patch := vit_config.get("patch_size", 16)):
            raise UserError(f"model.image_size must be a multiple of the patch size, {patch}")


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """(batch, positions, ...) -> (batch, ...), in fp32, over the positions where `mask` is 1."""
    weights = mask.reshape(*mask.shape, *[1] * (values.ndim - 2))
    return (values.float() * weights).sum(1) / weights.sum(1)


def up_to_last(mask: Tensor) -> Tensor:
    """Fills the holes that the later questions of a conversation leave in the mask of its answers."""
    return mask.flip(1).cummax(1).values.flip(1)


@dataclass
class Encoded:
    """An image and a prompt, as the decoder reads them. See `Backbone.summarize` and `Backbone.extend`."""

    states: Tensor  # (batch, positions, width)
    mask: Tensor  # (batch, positions), 0 at padding
    visual_positions: int = 0  # how many leading positions stand for the image alone

    def pooled(self, start: int = 0, stop: int | None = None) -> Tensor:
        """(batch, width): the mean of the states at these positions, without padding."""
        return masked_mean(self.states[:, start:stop], self.mask[:, start:stop])


@dataclass
class Summary:
    """Vectors, (batch, width), for what the model has made of an image and a question."""

    whole: Tensor
    question: Tensor
    image: Tensor | None  # where some positions stand for the image alone


@dataclass
class TokenLogits:
    """Teacher-forced predictions. Positions include the end-of-sequence token."""

    logits: Tensor  # (batch, positions, vocabulary)
    targets: Tensor  # (batch, positions)
    mask: Tensor  # (batch, positions), 0 at padding and at a conversation's later questions

    def cross_entropy(self) -> Tensor:
        """(batch,): the mean of -log p(target) over each sample's tokens."""
        losses = F.cross_entropy(self.logits.float().flatten(0, 1), self.targets.flatten(), reduction="none")
        return masked_mean(losses.view_as(self.mask), self.mask)

    def split(self, sizes: list[int]) -> list["TokenLogits"]:
        parts = (tensor.split(sizes) for tensor in (self.logits, self.targets, self.mask))
        return [TokenLogits(*part) for part in zip(*parts, strict=True)]


@dataclass
class AdapterBatch:
    """What one adapter should write."""

    adapter: str
    features: Features
    prompts: Sequence[Question]
    targets: Sequence[Target]


@dataclass(frozen=True)
class Generation:
    text: str
    log_prob: float  # the mean over its tokens, end-of-sequence included
    ended: bool  # False when it was cut off at `max_new_tokens`


class Backbone(nn.Module, ABC):
    """A subclass builds its modules and tokenizer, implements the abstract methods and is then frozen by `freeze`."""

    Settings: ClassVar[type[BackboneSettings]]
    writes_question_marks: ClassVar[bool] = True
    blocks_are_causal: ClassVar[bool] = False  # so that the first token in `feed_forward_layers` has seen nothing
    shares_images: ClassVar[bool] = False  # whether a batch's questions about one image are answered with less work
    reads_regions: ClassVar[bool] = False  # a detector's region features, in place of pixels
    length_keys: ClassVar[str] = "model.max_text_tokens"  # for a warning about texts that are cut
    chats: ClassVar[bool] = False  # whether it takes several turns, and questions with no image or with several

    tokenizer: PreTrainedTokenizerBase
    end_token_id: int
    adapters: Adapters
    fingerprint: str
    adapted_layers_see_rows = True  # False where their input is the tokens of all rows, packed without padding
    features_are_pixels = False  # where the image encoder takes adapters, and so runs in `encode_prompts`
    own_processor: OwnProcessor | None = None  # with one, `encode_images` takes and returns a `FeatureList`
    _recorded: list[Generation] | None = None
    _watcher: Watcher | None = None
    _noted: tuple[Cuts, ...] = ()  # one for each open block of `noting_cuts`

    def __init__(self, settings: BackboneSettings) -> None:
        super().__init__()
        self.settings = settings

    @classmethod
    @abstractmethod
    def weight_sources(cls, settings: Any) -> dict[str, str]:
        """The files, folders, URLs or hub names to load, by configuration key."""

    @abstractmethod
    def adapter_layers(self) -> list[str]:
        """The names of the linear layers that take adapters."""

    @abstractmethod
    def feed_forward_layers(self) -> list[tuple[str, str]]:
        """The first and last linear layer of each feed-forward module, in the transformer that attends to the image."""

    @property
    @abstractmethod
    def token_embeddings(self) -> nn.Embedding:
        """The prompt's frozen input embeddings. They are as wide as the encoded states."""

    @abstractmethod
    def encode_images(self, pixels: Any) -> Features:
        """(batch, 3, height, width) -> (batch, patches, width). No adapter may act here: the result is cached."""

    @abstractmethod
    def encode_prompts(self, features: Features, prompts: Sequence[Any]) -> Encoded:
        """Encodes each prompt with its image. A prompt is plain text, unless the backbone `chats`."""

    @abstractmethod
    def target_tokens(self, texts: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Ids and mask, (batch, positions), of what the decoder should write, with no start token."""

    @abstractmethod
    def token_logits(self, encoded: Encoded, targets: Tensor, mask: Tensor) -> Tensor:
        """(batch, positions, vocabulary): position k predicts `targets[:, k]` from the tokens before it."""

    @abstractmethod
    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        """Runs transformers' `generate` with `options`. Returns ids, (batch, positions), with no start token."""

    @classmethod
    def transformers_name(cls, name: str) -> str:
        """What the same model in Hugging Face's transformers calls a layer that takes adapters."""
        raise UserError(f"{name} has no known counterpart in transformers; export it under LAVIS's names")

    @classmethod
    def stand_in(cls, settings: Any) -> Any:
        """For `plan`: settings that load no weights and give a model of the same shapes, or `None`."""
        return None

    @classmethod
    def check_files(cls, settings: Any) -> None:
        """Refuses a model that could not be loaded, as far as that shows without reading its weights."""

    def unpadded_processor(self) -> OwnProcessor | None:
        """`own_processor`, without any padding to a square."""
        return self.own_processor

    def copied_modules(self) -> dict[str, float]:
        """The modules of which each adapter trains a copy, each with its multiple of the learning rate."""
        return {}

    def first_task_modules(self) -> Collection[str]:
        """Those of `copied_modules` whose copies train in the first task only."""
        return ()

    def adapter_embeddings(self) -> list[str]:
        """The names of any embedding tables that take LoRA, beside `adapter_layers`."""
        return []

    def stored_name(self, name: str) -> str:
        """What checkpoints call the layer `name`."""
        return name

    def encode_questions(self, features: Features, questions: Sequence[Question]) -> Encoded:
        """`encode_prompts` with the prompt for answering, which is the same in training and testing."""
        return self.encode_prompts(features, [*map(self.prompt, questions)])

    def clean_question(self, question: Question) -> str:
        """Its own text alone, as the model reads it."""
        return _CLEANINGS[self.settings.question_cleaning](text_of(question))

    def prompt(self, question: Question) -> Question:
        return self.settings.prompt.replace("{question}", self.clean_question(_in_one_text(question)))

    def summarize(self, encoded: Encoded) -> Summary:
        """Call it with the adapters active that made `encoded`: a model with no encoder has yet to read it."""
        split = encoded.visual_positions
        return Summary(encoded.pooled(), encoded.pooled(split), encoded.pooled(0, split) if split else None)

    def extend(self, encoded: Encoded, vectors: Tensor) -> Encoded:
        """Gives the decoder one more thing to read: `vectors`, (batch, width), which are like those of a `Summary`."""
        states = torch.cat([encoded.states, vectors[:, None].to(encoded.states)], dim=1)
        return Encoded(states, F.pad(encoded.mask, (0, 1), value=1), encoded.visual_positions)

    def decode(self, encoded: Encoded, targets: Sequence[Target]) -> TokenLogits:
        return self.decode_tokens(encoded, *self.target_tokens(targets))

    def decode_tokens(self, encoded: Encoded, targets: Tensor, mask: Tensor) -> TokenLogits:
        """`decode` for the `targets` and `mask` of other `TokenLogits`."""
        return TokenLogits(self.token_logits(encoded, targets, mask), targets, mask)

    def decode_each(self, batches: Sequence[AdapterBatch]) -> list[TokenLogits]:
        """`encode_prompts` and `decode` for each. A backbone may share work between them."""
        found = []
        for batch in batches:
            with self.adapters.use(batch.adapter):
                found.append(self.decode(self.encode_prompts(batch.features, batch.prompts), batch.targets))
        return found

    @torch.no_grad()
    def generate_logits(self, encoded: Encoded, decoding: Decoding) -> TokenLogits:
        """The logits of the tokens that the model itself writes."""
        ids = self._generate_ids(encoded, decoding)
        is_end = (ids == self.end_token_id).long()
        return self.decode_tokens(encoded, ids, (is_end.cumsum(1) - is_end == 0).long())

    def generate(self, encoded: Encoded, decoding: Decoding) -> list[Generation]:
        found = self.generate_logits(encoded, decoding)
        texts = self._texts(found.targets)
        losses, ended = found.cross_entropy().tolist(), (found.targets == self.end_token_id).any(1).tolist()
        generations = [Generation(text, -loss, end) for text, loss, end in zip(texts, losses, ended, strict=True)]
        if self._recorded is not None:
            self._recorded += generations
        return generations

    @torch.no_grad()
    def generate_texts(self, encoded: Encoded, decoding: Decoding) -> list[str]:
        """The texts of `generate`, without the further pass that its confidences take."""
        if self._recorded is not None:
            return [generation.text for generation in self.generate(encoded, decoding)]
        return self._texts(self._generate_ids(encoded, decoding))

    def _generate_ids(self, encoded: Encoded, decoding: Decoding) -> Tensor:
        options = by_row(decoding.options(), len(encoded.mask), self.device)
        return self.generate_tokens(encoded, **watched(options, self._watcher))

    @contextmanager
    def watching(self, watcher: Watcher) -> Iterator[None]:
        """Calls `watcher` before each token that is generated inside the block."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    @contextmanager
    def recording(self) -> Iterator[list[Generation]]:
        """Collects all that is generated inside the block, with its confidence."""
        recorded: list[Generation] = []
        self._recorded = recorded
        try:
            yield recorded
        finally:
            self._recorded = None

    def answers_in(self, rows: list[list[int]]) -> list[str]:
        """The text of each row of ids that the model has written, or is writing."""
        return [text.strip() for text in self.tokenizer.batch_decode(rows, skip_special_tokens=True)]

    def _texts(self, ids: Tensor) -> list[str]:
        """Of ids that the model wrote."""
        rows = ids.tolist()
        texts = self.answers_in(rows)
        for cuts in self._noted:
            for text, row in zip(texts, rows, strict=True):
                if self.end_token_id in row:
                    cuts.written_tokens[text] = row.index(self.end_token_id) + 1
                else:
                    cuts.written_tokens[text] = len(row)
                    cuts.cut_off.add(text)
        return texts

    @contextmanager
    def noting_cuts(self) -> Iterator[Cuts]:
        """Collects the texts that are cut, and those that are cut off, inside the block. It takes no further pass."""
        outer, cuts = self._noted, Cuts()
        self._noted = (*outer, cuts)
        try:
            yield cuts
        finally:
            self._noted = outer

    def _note_shortened(self, texts: Iterable[Question | Target], limit: int | None = None) -> None:
        """Notes those of the texts that are too long."""
        if self._noted:
            shortened = {text_of(text) for text in texts if self.count_cut([text], limit)}
            for cuts in self._noted:
                cuts.shortened |= shortened

    def embed_questions(self, questions: Sequence[Question]) -> Tensor:
        """(batch, width): the mean input embedding of each bare question."""
        ids, mask = self.tokenize([self.clean_question(question) for question in questions])
        return masked_mean(self.token_embeddings(ids), mask)

    def embed_images(self, features: Features) -> Tensor:
        """(batch, any width): the mean of each image's frozen features, and zeros where a sample has no image."""
        if not isinstance(features, Tensor) or self.features_are_pixels:
            raise UserError(f"this method needs `embed_images`, which {type(self).__name__} does not define")
        return features.float().flatten(1, -2).mean(1)

    def parallel_adapters(self, branches: Branches) -> AbstractContextManager[None]:
        """For adapters other than LoRA. Inside the block, the branch under (first, last) reads the input of the layer
        `first`, and its result is added to the output of the layer `last`."""
        return self.adapters.in_parallel(branches)

    def tokenize(self, texts: Sequence[str], limit: int | None = None) -> tuple[Tensor, Tensor]:
        """Padded ids and mask. Text that spells a control token, such as `</s>`, is broken up to stay text."""
        control = "|".join(map(re.escape, self.tokenizer.all_special_tokens))
        plain = [re.sub(control, lambda match: f"{match[0][0]} {match[0][1:]}", text) for text in texts]
        limit = limit or self.text_limit
        tokens = self.tokenizer(plain, padding="longest", truncation=True, max_length=limit)
        ids, mask = (np.array(rows, dtype=np.int64) for rows in (tokens.input_ids, tokens.attention_mask))
        self._note_shortened((texts[row] for row in np.flatnonzero(mask.sum(1) == limit)), limit)
        return upload(ids, self.device), upload_mask(mask, self.device)

    @cached_property
    def text_positions(self) -> int | None:
        """The most tokens of one prompt or answer for which the model has positions, if those set a limit."""
        return positions_of(self, self.token_embeddings)

    @property
    def text_limit(self) -> int:
        """The number of tokens to which prompts and targets are cut."""
        chosen, positions = self.settings.max_text_tokens, self.text_positions
        if chosen and positions:
            return min(chosen, positions)
        return chosen or positions or UNBOUNDED_TEXT_TOKENS

    def describe_limits(self) -> str:
        """Completes "longer than", in a message about texts that are cut."""
        limits = self.length_keys
        if self.text_limit != self.settings.max_text_tokens:
            limits = limits.replace("model.max_text_tokens", f"the {self.text_limit} tokens that the model reads")
        if self.settings.question_cleaning == "lavis":
            limits += f" or the {LAVIS_WORDS} words that model.question_cleaning=lavis keeps"
        return limits

    def cuts_question(self, question: Question) -> bool:
        """Whether the model would miss a part of it, through its cleaning or for lack of room."""
        if self.settings.question_cleaning == "lavis" and len(_lavis_words(_in_one_text(question))) > LAVIS_WORDS:
            return True
        return self.count_cut([self.prompt(question)]) > 0

    def count_cut(self, texts: Iterable[Any], limit: int | None = None) -> int:
        """How many of them `tokenize` would cut short."""
        limit = limit or self.text_limit
        # Hardly any text has more tokens than bytes, beyond its start and end, so most need no tokenising.
        long = (text for text in texts if len(text.encode()) + 3 > limit)
        return sum(len(self.tokenizer(text, truncation=True, max_length=limit + 1).input_ids) > limit for text in long)

    def count_prompt_tokens(self, features: Features, prompts: Sequence[Any]) -> list[int]:
        """Of each prompt. Those of the image count only where the language model reads it as part of a chat."""
        return self.tokenize(prompts)[1].sum(1).tolist()

    def count_cut_answers(self, texts: Iterable[Any]) -> int:
        return self.count_cut(texts)

    def unwritable(self, answers: Collection[str], limit: int | None = None) -> list[str]:
        """The answers that `generate` could never return: too long, or with characters that the tokenizer loses."""
        texts, written, limit = sorted(answers), [], limit or self.settings.decoding.max_new_tokens
        for start in range(0, len(texts), 4096):
            ids, _ = self.target_tokens(texts[start : start + 4096])
            written += self.answers_in(ids[:, :limit].tolist())
        return [text for text, back in zip(texts, written, strict=True) if plain_text(text) != plain_text(back)]

    def layer_sizes(self, name: str) -> tuple[int, int]:
        """The input and output size of a linear layer."""
        layer: Any = self.get_submodule(name)
        return layer.in_features, layer.out_features

    def require_adapted_states(self) -> None:
        """For a method with a loss on the encoded states: refuses settings under which no adapter shapes them."""

    @property
    def width(self) -> int:
        """Of the encoded states."""
        return self.token_embeddings.embedding_dim

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def freeze(self, device: torch.device, dtype: torch.dtype) -> None:
        """Ends construction. Matrices are stored in `dtype`; norms stay in fp32, as autocast expects."""
        self.requires_grad_(False)
        self.fingerprint = self.hash_weights()
        self._place(device, dtype)
        self.configure(self.settings)
        self.eval()

    def _fp32_modules(self) -> Collection[nn.Module]:
        """Those whose matrices stay in fp32 too."""
        return ()

    def _place(self, device: torch.device, dtype: torch.dtype) -> None:
        wide = self._fp32_modules()
        for module in self.modules():
            target = dtype if isinstance(module, nn.Linear | nn.Conv2d) and module not in wide else torch.float32
            for parameter in module.parameters(recurse=False):
                if parameter.is_floating_point():  # packed weights stay as they are
                    parameter.data = parameter.data.to(device, target)
        self.to(device)

    def configure(self, settings: BackboneSettings) -> None:
        """Takes settings that differ from its own in no key that binds a checkpoint. No adapter may have been added."""
        self.settings = settings
        layers = [*self.adapter_layers(), *self.adapter_embeddings()]
        self.adapters = Adapters(self, layers, settings.lora, self.stored_name, self.copied_modules())

    def train(self, mode: bool = True) -> "Backbone":
        """The frozen layers never use dropout; trainable adapters do."""
        super().train(False)
        self.training = mode
        if hasattr(self, "adapters"):
            self.adapters.set_dropout(mode)
        return self

    def _fingerprinted_weights(self) -> Iterator[Tensor]:
        # Interpolated position embeddings can differ in the last bit between processors.
        return (parameter for name, parameter in self.named_parameters() if not name.endswith("pos_embed"))

    def hash_weights(self) -> str:
        digest = hashlib.sha1(usedforsecurity=False)
        for weight in self._fingerprinted_weights():
            digest.update(weight.detach().bfloat16().cpu().contiguous().view(torch.int16).numpy().data)
        return digest.hexdigest()
