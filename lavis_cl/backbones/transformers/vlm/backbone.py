"""The backbone: a stock model, its chat, and the path that drives it. That is `FastPath` if it gives the stock
logits, and otherwise `StockPath`."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from lavis_cl.backbones.base import Backbone, Encoded, Summary
from lavis_cl.backbones.decoder_only import with_soft_token
from lavis_cl.backbones.features import FeatureList
from lavis_cl.backbones.out_of_memory import is_out_of_memory
from lavis_cl.backbones.transformers.vlm.attention import speed_up_image_encoder
from lavis_cl.backbones.transformers.vlm.chat import Chat
from lavis_cl.backbones.transformers.vlm.checks import are_close, compare_with_generate, plain_language_model
from lavis_cl.backbones.transformers.vlm.fast_path import FastPath
from lavis_cl.backbones.transformers.vlm.loading import (
    UnsupportedModel,
    cause_of,
    load_config,
    load_model,
    load_processor,
    refusing_unsupported,
)
from lavis_cl.backbones.transformers.vlm.packing import only_where_wanted
from lavis_cl.backbones.transformers.vlm.prefixes import (
    QUESTION,
    TEXT_ONLY,
    Prefix,
    Processor,
    run_stock,
)
from lavis_cl.backbones.transformers.vlm.quantization import quantized
from lavis_cl.backbones.transformers.vlm.stock_path import StockPath
from lavis_cl.backbones.transformers.vlm.templates import THINKING
from lavis_cl.backbones.uploads import padded_table, upload, upload_mask
from lavis_cl.backbones.vlm_settings import VlmSettings
from lavis_cl.datasets.conversation import (
    Question,
    QuestionInContext,
    Target,
    TargetInContext,
    Turns,
    in_context,
    text_of,
)
from lavis_cl.errors import UserError, unknown

_PROJECTOR = r".*\.(multi_modal_projector|connector|embed_vision|visual\.merger)"
logger = logging.getLogger(__name__)


class VlmBackbone(Backbone):
    Settings = VlmSettings
    blocks_are_causal = True
    shares_images = True
    chats = True
    length_keys = "model.max_text_tokens or model.max_conversation_tokens"
    settings: VlmSettings
    own_processor: Processor
    _path: FastPath | StockPath

    def __init__(self, settings: VlmSettings) -> None:
        super().__init__(settings)
        config = load_config(settings)
        self._refusing_unsupported = partial(refusing_unsupported, settings.pretrained, config.model_type)
        with self._refusing_unsupported():
            processor = load_processor(settings)
            self.tokenizer = processor.tokenizer
            positions = getattr(config.get_text_config(), "max_position_embeddings", None)
            self.text_positions = positions and positions // 2  # the image and the answer need room too
            self.own_processor = Processor(processor, config, settings.train_projector, settings.pad_to_square)
            self._trial = self.own_processor(Image.radial_gradient("L").resize((224, 56)).convert("RGB"))
            sample = self._trial["input_ids"][0].tolist()
            self._chat = Chat(processor, self.text_limit, settings.max_conversation_tokens, sample)
            if settings.chat_template_options.get(THINKING) and self._chat.thought_end_id is None:
                raise UnsupportedModel(f"its chat template does not show where a thought ends; leave out {THINKING}")
            self.stock = load_model(settings, config)
            self._own_attention = self.stock.get_decoder().config._attn_implementation
            self._find_layers()
        self.end_token_id = self._chat.end_id
        stock_ends = torch.tensor(self.stock.generation_config.eos_token_id or []).flatten().tolist()
        self.end_token_ids = [*dict.fromkeys([self.end_token_id, *stock_ends])]
        self.is_loaded_in_4bit = settings.load_in_4bit  # peft looks for this

    def _find_layers(self) -> None:
        """Before any adapter wraps them."""
        names, language = {module: name for name, module in self.named_modules()}, self.stock.get_decoder()
        self._blocks = [names[m] for m in language.modules() if isinstance(m, GradientCheckpointingLayer)]
        inside = (module for block in self._blocks for module in self.get_submodule(block).modules())
        self.linear_layers = [names[module] for module in inside if type(module) is nn.Linear]
        if language is self.stock or not self.linear_layers:
            raise UnsupportedModel("it has no language model with linear layers")
        kinds = {name.rpartition(".")[2] for name in self.linear_layers}
        for kind in set(self.settings.lora_layers) - kinds:
            raise unknown("layer in model.lora_layers", kind, kinds)
        self._projector = next((name for name in names.values() if re.fullmatch(_PROJECTOR, name)), "")
        if self.settings.train_projector and not self._projector:
            raise UnsupportedModel("its projector was not found; set model.train_projector=false")

    @classmethod
    def weight_sources(cls, settings: VlmSettings) -> dict[str, str]:
        return {
            key: source for key in ("pretrained", "vision_model", "projector") if (source := getattr(settings, key))
        }

    @classmethod
    def stand_in(cls, settings: VlmSettings) -> VlmSettings:
        return replace(settings, random_weights=True, load_in_4bit=False)

    @classmethod
    def check_files(cls, settings: VlmSettings) -> None:
        config = load_config(settings)
        with refusing_unsupported(settings.pretrained, config.model_type):
            load_processor(settings)

    @classmethod
    def transformers_name(cls, name: str) -> str:
        return name

    def stored_name(self, name: str) -> str:
        return name.removeprefix("stock.")

    def adapter_layers(self) -> list[str]:
        chosen = self.settings.lora_layers
        return [name for name in self.linear_layers if not chosen or name.rpartition(".")[2] in chosen]

    def unpadded_processor(self) -> Processor:
        return Processor(self.own_processor.stock, self.stock.config, self.settings.train_projector, pads=False)

    def copied_modules(self) -> dict[str, float]:
        return {self._projector: self.settings.projector_lr_scale} if self.settings.train_projector else {}

    def feed_forward_layers(self) -> list[tuple[str, str]]:
        pairs = []
        for block in self._blocks:
            layers = [name for name in self.linear_layers if name.rpartition(".")[0] == f"{block}.mlp"]
            lasts = [name for name in layers[1:] if self.layer_sizes(name)[1] == self.width]
            if not lasts:
                raise UserError(
                    f"this method needs a plain feed-forward module, and {self.stored_name(block)} has none"
                )
            pairs.append((layers[0], lasts[-1]))
        return pairs

    @property
    def token_embeddings(self) -> nn.Embedding:
        return self.stock.get_input_embeddings()

    def prompt(self, question: Question) -> Question:
        if isinstance(question, str):
            return self._prompt(question, None)
        history = self._prompted(question.history, question.instruction)
        text = self._prompt(question.text, question.instruction)
        return replace(question, text=text, system=self.clean_question(question.system), history=history)

    def _prompt(self, question: str, instruction: str | None) -> str:
        """A record's own instruction takes the place of the model's. None is added to a text that ends with it."""
        instruction = self.settings.instruction if instruction is None else instruction
        question = question.removesuffix(f"\n{instruction}") if instruction else question
        text = self.settings.prompt.replace("{question}", self.clean_question(question))
        return f"{text}\n{instruction}" if instruction and not text.endswith(f"\n{instruction}") else text

    def _prompted(self, turns: Turns, instruction: str | None) -> Turns:
        return tuple(turn._replace(question=self._prompt(turn.question, instruction)) for turn in turns)

    def tokenize(self, texts: Sequence[str], limit: int | None = None) -> tuple[Tensor, Tensor]:
        self._note_shortened(texts)
        return self._padded(self._chat.text_ids(text)[: limit or self.text_limit] for text in texts)

    @property
    def text_limit(self) -> int:
        """These models compute their positions, so a user may choose to go beyond those that they were trained on."""
        return self.settings.max_text_tokens or super().text_limit

    def target_tokens(self, texts: Sequence[Target]) -> tuple[Tensor, Tensor]:
        self._note_shortened(texts)
        ids, masks = zip(*map(self._target_ids, texts), strict=True)
        return self._padded(ids)[0], upload_mask(padded_table(masks, 0), self.device)

    def _target_ids(self, target: Target) -> tuple[list[int], list[int]]:
        if isinstance(target, str):
            return self._chat.target_ids(target)
        later = self._prompted(target.follow_ups, target.instruction)
        return self._chat.target_ids(target.text, self._cut_turns(later, target.instruction))

    def _prompt_ids(self, prompt: QuestionInContext, has_image: bool) -> list[int]:
        history = self._cut_turns(prompt.history, prompt.instruction)
        text = self._cut(prompt.text, prompt.instruction)
        return self._chat.prompt_ids(text, history, has_image, self._chat.cut(prompt.system))

    def count_cut(self, texts: Iterable[Question | Target], limit: int | None = None) -> int:
        return sum(map(self._is_cut, texts))

    def _is_cut(self, said: Question | Target) -> bool:
        if isinstance(said, TargetInContext):
            system, turns, instruction = "", self._prompted(said.follow_ups, said.instruction), said.instruction
        else:
            prompt = in_context(said)
            system, turns, instruction = prompt.system, prompt.history, prompt.instruction
        prompts = [text_of(said), *(turn.question for turn in turns)]
        texts = [system, *(self._parted(text, instruction)[0] for text in prompts), *(turn.answer for turn in turns)]
        return any(map(self._chat.is_cut, texts)) or len(self._chat.fitting(turns)) < len(turns)

    def _cut_turns(self, turns: Turns, instruction: str | None) -> Turns:
        return tuple(turn._replace(question=self._cut(turn.question, instruction)) for turn in turns)

    def _cut(self, prompt: str, instruction: str | None) -> str:
        text, ending = self._parted(prompt, instruction)
        return self._chat.cut(text) + ending

    def _parted(self, prompt: str, instruction: str | None) -> tuple[str, str]:
        """Its text, and the instruction at its end, which is never cut."""
        ending = f"\n{instruction or self.settings.instruction}"
        return (prompt.removesuffix(ending), ending) if prompt.endswith(ending) else (prompt, "")

    def _padded(self, rows: Iterable[list[int]]) -> tuple[Tensor, Tensor]:
        ids = padded_table(list(rows), -1)
        mask = (ids >= 0).astype(np.int64)
        return upload(np.where(mask, ids, self.end_token_id), self.device), upload_mask(mask, self.device)

    def answers_in(self, rows: list[list[int]]) -> list[str]:
        return super().answers_in([self._chat.without_thought(row) for row in rows])

    def encode_images(self, pixels: FeatureList) -> FeatureList:
        with self._refusing_unsupported():
            return FeatureList(map(self._path.prefix, pixels.images))

    @property
    def image_end_id(self) -> int | None:
        """The last token of an image's prefix, unless a chat's text can hold that token too."""
        text = self._chat.prompt_ids(QUESTION)
        last = int(self._trial["input_ids"][0, -len(text) - 1])
        return last if self._chat.is_control(last) and last not in text else None

    @property
    def _trained_projector(self) -> nn.Module | None:
        return self.get_submodule(self._projector) if self.settings.train_projector else None

    def embed_images(self, features: FeatureList) -> Tensor:
        """Where the projector trains, these are the features before it."""
        distinct = {id(prefix): prefix for prefix in features.images if TEXT_ONLY not in prefix}
        means = {key: self._path.describe(prefix) for key, prefix in distinct.items()}
        return torch.stack([means.get(id(prefix), self._no_feature) for prefix in features.images])

    def encode_prompts(self, features: FeatureList, prompts: Sequence[Question]) -> Encoded:
        self._note_shortened(prompts)
        pairs = zip(prompts, features.images, strict=True)
        texts = [self._prompt_ids(in_context(prompt), TEXT_ONLY not in image) for prompt, image in pairs]
        return self._encode(features.images, texts)

    def _encode(self, prefixes: Sequence[Prefix], texts: Sequence[list[int]]) -> Encoded:
        ids, mask = self._padded(texts)
        return self._path.encode(prefixes, texts, self.token_embeddings(ids).to(self._dtype), mask)

    def count_prompt_tokens(self, features: FeatureList, prompts: Sequence[Question]) -> list[int]:
        return [
            self._path.prefix_length(image) + len(self._prompt_ids(in_context(prompt), TEXT_ONLY not in image))
            for prompt, image in zip(prompts, features.images, strict=True)
        ]

    def token_logits(self, encoded: Encoded, targets: Tensor, mask: Tensor) -> Tensor:
        return self._path.token_logits(encoded, targets, mask)

    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        return self._path.generate(encoded, self.end_token_ids, **options)

    def summarize(self, encoded: Encoded) -> Summary:
        return self._path.summarize(encoded)

    def extend(self, encoded: Encoded, vectors: Tensor) -> Encoded:
        return with_soft_token(encoded, vectors)

    def freeze(self, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype
        super().freeze(device, dtype)
        if device.type == "cpu" and dtype == torch.bfloat16:
            speed_up_image_encoder(self.stock)
        last = self.get_submodule(self._blocks[-1])
        last.forward = partial(only_where_wanted, last, last.forward)
        for name in self._blocks if self.settings.gradient_checkpointing else ():
            block = self.get_submodule(name)
            block.forward = partial(self.adapters.checkpointed, name, block.forward)
        with (
            self._refusing_unsupported(),
            torch.no_grad(),
            torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16),
        ):
            self._choose_path()

    def _place(self, device: torch.device, dtype: torch.dtype) -> None:
        for name in self.linear_layers if self.settings.load_in_4bit else ():
            self.set_submodule(name, quantized(self.get_submodule(name), device, dtype))
        super()._place(device, dtype)

    def _fingerprinted_weights(self) -> Iterator[Tensor]:
        """A changed chat template or tokenizer makes another model too. The ids go as bytes, which bf16 holds."""
        yield from self.parameters()
        yield self._trial["input_ids"].long().view(torch.uint8)

    def _choose_path(self) -> None:
        trial = {name: part.to(self.device) for name, part in self._trial.items()}
        try:
            example = self._take_fast_path(trial)
        except Exception as error:  # a model of an unforeseen kind can fail in any way
            if isinstance(error, MemoryError) or is_out_of_memory(error):  # or this rank alone would change its path
                raise
            self._take_stock_path()
            example = self._check_stock_path(trial)
            logger.warning(
                "%s runs through its own forward and generate, with no feature cache, which is slower. The fast path "
                "cannot drive it: %s.",
                self.settings.pretrained,
                cause_of(error),
            )
        self._no_feature = torch.zeros_like(self._path.describe(example))

    def _take_fast_path(self, trial: dict[str, Tensor]) -> Prefix:
        """Refuses a model that does something between its image and its logits which our passes leave out."""
        projector = self._trained_projector
        with plain_language_model(self.stock):
            prefix, output = run_stock(self.stock, trial, self._chat, projector, to_the_end=True)
        path = FastPath(self.stock, self._chat, self.adapters, projector, self.settings, self._dtype, prefix)
        self._path = path
        texts = [self._chat.prompt_ids(text) for text in (QUESTION, f"{QUESTION} Look closely.")]
        encoded = self._encode([prefix, prefix], texts)
        taught = self.decode(encoded, ["yes", "no"]).logits[0, 0]
        written = path.decoder(encoded, [self.end_token_id]).next_logits(encoded.mask[:, :1])[0]
        if not all(are_close(found, output.logits[0, -1], self._dtype) for found in (taught, written)):
            raise UnsupportedModel("it does more than pass the image and the text through its language model and head")
        return prefix

    def _take_stock_path(self) -> None:
        if self.stock.get_decoder().config._attn_implementation != self._own_attention:
            self.stock.set_attn_implementation({"text_config": self._own_attention})
        projector, end_ids = self._trained_projector, self.end_token_ids
        self._path = StockPath(self.stock, self._chat, self.adapters, projector, end_ids, self.settings, self._trial)
        self.features_are_pixels = True

    def _check_stock_path(self, trial: dict[str, Tensor]) -> Prefix:
        """With two images of other shapes, and a question with none."""
        square = self.own_processor(Image.linear_gradient("L").resize((96, 96)).convert("RGB"))
        rows = [trial, {name: part.to(self.device) for name, part in square.items()}]
        features = self.encode_images(FeatureList([*rows, self.own_processor(None)]))
        texts = [self._chat.prompt_ids(QUESTION, has_image=has_image) for has_image in (True, True, False)]
        ids = torch.tensor([self._chat.opening_ids() + texts[-1]], device=self.device)
        rows.append({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        if "token_type_ids" in trial:
            rows[-1]["token_type_ids"] = torch.zeros_like(ids)
        compare_with_generate(self, self.stock, self._encode(features.images, texts), rows, self._dtype)
        return features.images[0]
