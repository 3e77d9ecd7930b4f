"""VL-T5 (Cho et al., ICML 2021), as VQACL uses it: T5 reads a question and the features of a detector's regions.

An adapter is a copy of the whole model, so all its weights train. It is made of transformers' T5 on both stacks.

It ignores `model.lora`, and at full size each teacher or expert takes 0.9 GB. `ask`, `serve` and `export-adapter`
refuse it, and so do `moe_adapters` and the methods that work on LoRA's matrices: `o_lora`, `hide`, `disco` and
`reg_lora`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import T5Config, T5ForConditionalGeneration
from transformers.models.t5.modeling_t5 import T5LayerNorm

from lavis_cl.backbones import t5_passes
from lavis_cl.backbones.base import Backbone, BackboneSettings, Decoding, Encoded
from lavis_cl.backbones.features import FeatureList
from lavis_cl.backbones.hub import HubCheckpoint, read_tokenizer
from lavis_cl.backbones.weights import is_weight_file, load_weights, locate, read_weights
from lavis_cl.config.roles import BINDING, RECORDED, SEED, TRAINING
from lavis_cl.config.settings import BELOW_ONE, POSITIVE, require
from lavis_cl.datasets.regions import MOST_REGIONS, Regions
from lavis_cl.errors import UserError

_TIED = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
_SIZES = ("d_model", "d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads")


@dataclass
class VLT5Settings(BackboneSettings):
    pretrained: Annotated[str, RECORDED] = ""
    """A T5's hub name or folder, or the file of a VL-T5 checkpoint, without which the weights are random."""
    tokenizer: Annotated[str, RECORDED] = "google-t5/t5-base"
    """The hub name or folder of the tokenizer, which gives the model's sizes too."""
    t5_config: Annotated[dict[str, Any], BINDING] = field(default_factory=dict)
    """Changes to those sizes."""
    init_seed: Annotated[int, SEED] = 0
    """The seed of the random weights, which the model types set to run.seed."""
    feature_size: Annotated[int, BINDING, POSITIVE] = 2048
    """The number of features of a region."""
    dropout: Annotated[float, TRAINING, BELOW_ONE] = 0.1
    """The dropout rate in training."""
    image_size: int | None = None  # type: ignore[assignment]
    """Refused, because this model reads no pixels."""
    prompt: str = "vqa: {question}"
    question_cleaning: str = "none"
    max_answer_tokens: Annotated[int | None, TRAINING, POSITIVE] = None
    """The most tokens in a target, and by default max_text_tokens."""
    decoding: Decoding = field(default_factory=lambda: Decoding(num_beams=1, length_penalty=1.0, max_new_tokens=20))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes(t5_config=_SIZES)
        require(self.image_size is None, "image_size does not apply, as VL-T5 reads region features")


class _Processor:
    def __init__(self, feature_size: int) -> None:
        self._feature_size = feature_size

    def __call__(self, regions: Any) -> dict[str, Tensor]:
        if not isinstance(regions, Regions):
            raise UserError("VL-T5 reads a detector's region features, and cannot look at a photo")
        if (size := regions.features.shape[1]) != self._feature_size:
            raise UserError(f"the regions have {size} features each, and model.feature_size is {self._feature_size}")
        return {"regions": torch.tensor(regions.features), "boxes": torch.tensor(regions.relative_boxes)}

    def describe(self) -> dict[str, Any]:
        return {}


class _VisualEmbedding(nn.Module):
    """With the names of VL-T5's checkpoints."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.feat_embedding = nn.Sequential(nn.Linear(features, width), T5LayerNorm(width))
        self.absolute_vis_pos_embedding = nn.Sequential(nn.Linear(5, width), T5LayerNorm(width))
        self.img_order_embedding = nn.Embedding(2, width)

    def forward(self, features: Tensor, boxes: Tensor, tokens: Tensor) -> Tensor:
        """Region i also gets the i-th row of the table `tokens`, counted from its end."""
        x1, y1, x2, y2 = boxes.float().unbind(-1)
        area = (y1 - x1) * (y2 - x2)  # VL-T5 reads the corners in another order, and its weights were trained so
        placed = self.absolute_vis_pos_embedding(torch.stack([x1, y1, x2, y2, area], dim=-1))
        order = self.img_order_embedding.weight[0] + tokens[-features.shape[1] :].flip(0)
        return self.feat_embedding(features) + placed + order


class VLT5Backbone(Backbone):
    Settings = VLT5Settings
    settings: VLT5Settings
    reads_regions = True
    length_keys = "model.max_text_tokens or model.max_answer_tokens"
    features_are_pixels = True  # there is no image encoder whose work a cache could save
    adapted_layers_see_rows = False

    def __init__(self, settings: VLT5Settings) -> None:
        super().__init__(settings)
        self.own_processor = _Processor(settings.feature_size)
        self.tokenizer = read_tokenizer(settings.tokenizer)
        self.end_token_id = self.tokenizer.eos_token_id
        stored, _ = T5Config.get_config_dict(locate(settings.tokenizer))
        own = {"vocab_size": len(self.tokenizer) + MOST_REGIONS, "dropout_rate": settings.dropout}
        sizes = {key: stored[key] for key in _SIZES if key in stored} | settings.t5_config
        self.t5 = T5ForConditionalGeneration(T5Config(**sizes, **own, decoder_start_token_id=0))
        self.t5.encoder.visual_embedding = _VisualEmbedding(settings.feature_size, self.t5.config.d_model)
        for part in (self.t5.encoder.embed_tokens, self.t5.decoder.embed_tokens, self.t5.lm_head):
            part.weight = self.t5.shared.weight
        self._fill(seed=0)
        self._hash = super().hash_weights()
        if settings.init_seed != 0:
            self._fill(settings.init_seed)

    def hash_weights(self) -> str:
        """Of the weights at seed 0, so that a report takes all seeds for one model. A checkpoint holds its own seed."""
        return self._hash

    def _fill(self, seed: int) -> None:
        _initialize(self.t5, seed)
        if self.settings.pretrained:
            self._load(self.settings.pretrained)

    def _load(self, source: str) -> None:
        if is_weight_file(source):
            stored = read_weights(source).items()
            weights = {k.removeprefix("module.").replace("vis_encoder.", "encoder."): value for k, value in stored}
            return load_weights(self.t5, weights, source)
        weights, table = dict(HubCheckpoint(source)), self.t5.shared.weight.data.clone()
        if (known := weights.get("shared.weight")) is not None and known.shape[1] == table.shape[1]:
            table[: len(known)] = known[: len(table)]
            weights |= dict.fromkeys(("shared.weight", *_TIED), table)
        load_weights(self.t5, weights, source, needed=("shared", "encoder.block", "encoder.final", "decoder"))

    @classmethod
    def weight_sources(cls, settings: VLT5Settings) -> dict[str, str]:
        return {key: source for key in ("pretrained", "tokenizer") if (source := getattr(settings, key))}

    def stored_name(self, name: str) -> str:
        return name.removeprefix("t5.")

    def copied_modules(self) -> dict[str, float]:
        return {"t5": 1.0}

    def adapter_layers(self) -> list[str]:
        """They take no LoRA, but a method may put layers of its own beside them."""
        layers = (name for name, layer in self.named_modules() if isinstance(layer, nn.Linear))
        return [name for name in layers if ".SelfAttention." in name or ".DenseReluDense." in name]

    def feed_forward_layers(self) -> list[tuple[str, str]]:
        raise UserError("this method routes on a block's first token, and VL-T5's blocks get a batch's tokens packed")

    @property
    def token_embeddings(self) -> nn.Embedding:
        return self.t5.shared

    def encode_images(self, pixels: FeatureList) -> FeatureList:
        return pixels

    def embed_images(self, features: FeatureList) -> Tensor:
        return torch.stack([image["regions"].float().mean(0) for image in features.images])

    def encode_prompts(self, features: FeatureList, prompts: Sequence[str]) -> Encoded:
        """VL-T5 puts the regions after the text. They have no position bias, so the order makes no difference."""
        regions, boxes = (pad_sequence([image[key] for image in features.images], True) for key in ("regions", "boxes"))
        counts = torch.tensor([len(image["boxes"]) for image in features.images])
        ids, text_mask = self.tokenize(prompts)
        mask = torch.cat([(torch.arange(boxes.shape[1]) < counts[:, None]).to(text_mask), text_mask], dim=1)
        visual = self.t5.encoder.visual_embedding(regions, boxes, self.t5.shared.weight)
        embeddings = torch.cat([visual.float(), self.t5.shared(ids).float()], dim=1)
        return Encoded(t5_passes.encode(self.t5.encoder, embeddings, mask, boxes.shape[1]), mask, boxes.shape[1])

    def target_tokens(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        return self.tokenize(texts, self.settings.max_answer_tokens)

    def count_cut_answers(self, texts: Iterable[str]) -> int:
        return self.count_cut(texts, self.settings.max_answer_tokens)

    def token_logits(self, encoded: Encoded, targets: Tensor, mask: Tensor) -> Tensor:
        return t5_passes.decode(self.t5, F.pad(targets[:, :-1], (1, 0)), mask, encoded.states, encoded.mask)

    def generate_tokens(self, encoded: Encoded, **options: Any) -> Tensor:
        return t5_passes.write(self.t5, encoded.states, encoded.mask, self.end_token_id, **options)

    def _fp32_modules(self) -> list[nn.Module]:
        """Adapters start as copies of these weights, and train in fp32."""
        return list(self.modules())

    def _fingerprinted_weights(self) -> Iterator[Tensor]:
        return (weight for _, weight in sorted(self.t5.named_parameters(), key=lambda pair: pair[0]))


@torch.no_grad()
def _initialize(t5: Any, seed: int) -> None:
    """By T5's own rule, and the same on both stacks. The visual layers are drawn from N(0, 1), as VQACL leaves them."""
    generator, config = torch.Generator().manual_seed(seed), t5.config
    deviations = {"q": (config.d_model * config.d_kv) ** -0.5, "relative_attention_bias": config.d_model**-0.5}
    for name, weight in sorted(t5.named_parameters(), key=lambda pair: pair[0]):
        if weight.ndim == 1:
            weight.data = torch.full(weight.shape, float(name.endswith("weight")))
        else:
            deviation = deviations.get(name.split(".")[-2], weight.shape[1] ** -0.5) if ".block." in name else 1.0
            # Whole numbers from the generator are the same on every processor, where its normal draws may not be.
            uniform = (torch.randint(2**24, weight.shape, generator=generator).double() + 0.5) / 2**24
            weight.data = (torch.special.ndtri(uniform) * deviation).float()
