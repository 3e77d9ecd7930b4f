"""The image-text-to-text models of transformers, such as LLaVA, Qwen-VL, SmolVLM, InternVL and Gemma.

For a model with no model type, set `model_type=default` and name it in `pretrained`. Its language model must read the
image as tokens, before the question. Checkpoints that are already quantised are refused. A model with no chat
template, such as PaliGemma, reads the image and then `prompt`.

- On loading, our fast path is compared with the unchanged model. If they differ, as for Gemma, the model runs through
  its own `forward` and `generate`, and the log says why. That is slower, and has no feature cache.
- The loss covers the answer and its end token. Of the model's generation settings, only the end tokens are used.
- The text of a control token in a question is read as plain characters. A template that tells the date always tells 1
  January 2025.
- These models have no encoder. So `vs`, `madq`, `vqacl` and `moe_adapters` summarise a sample by the mean of the last
  layer over the text after the image. That adaptation is ours.
"""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Any

from omegaconf import MISSING

from lavis_cl.backbones.adapters import LoraSettings
from lavis_cl.backbones.base import BackboneSettings, Decoding
from lavis_cl.config.roles import ADAPTERS, BINDING, FREE, RECORDED, SCORING, TRAINING
from lavis_cl.config.settings import NOT_NEGATIVE, POSITIVE, one_of, require


@dataclass
class VlmSettings(BackboneSettings):
    pretrained: Annotated[str, RECORDED] = MISSING
    """The model's hub name or folder."""
    vision_model: Annotated[str, RECORDED] = ""
    """The image encoder of a LLaVA that is put together from parts, whose language model is then `pretrained`."""
    projector: Annotated[str, RECORDED] = ""
    """The file or URL of that LLaVA's projector."""
    random_weights: Annotated[bool, BINDING] = False
    """Whether the weights are random, which serves to check memory and speed."""
    trust_remote_code: Annotated[bool, FREE] = False
    """Whether code that comes with the model may run. It is never stored, so give it to every command."""
    image_size: int | None = None  # type: ignore[assignment]
    """Refused, because the model's own processor sizes the images."""
    image_processor: Annotated[dict[str, Any], BINDING] = field(default_factory=dict)
    """Changes to the model's own image processor, such as `{max_pixels: 200704}` or `{do_image_splitting: false}`."""
    pad_to_square: Annotated[bool, BINDING] = False
    """Whether images are padded to a square in the processor's mean colour, as LLaVA-1.5 trains."""
    chat_template: Annotated[str, BINDING, one_of("own", "vicuna_v1")] = "own"
    """The model's own chat template, or that of LLaVA's original code."""
    chat_template_options: Annotated[dict[str, Any], BINDING] = field(default_factory=dict)
    """Variables for the chat template. `enable_thinking` is false unless it is given. With it, raise
    `decoding.max_new_tokens`, since a thought that is cut off leaves no answer."""

    prompt: str = "{question}"
    instruction: Annotated[str, BINDING] = "Answer the question using a single word or phrase."
    """The text that follows each question, on a line of its own."""
    question_cleaning: Annotated[str, BINDING, one_of("none", "lowercase")] = "none"
    """Whether a question stays as it is, or is put in lower case."""
    max_conversation_tokens: Annotated[int, SCORING, POSITIVE] = 2048
    """The most tokens in all turns but the one that is asked. Beyond that, whole turns are left out and counted."""
    decoding: Decoding = field(default_factory=lambda: Decoding(num_beams=1, length_penalty=1.0, max_new_tokens=32))

    lora: LoraSettings = field(default_factory=lambda: LoraSettings(rank=16, scale=1.0, dropout=0.05))
    lora_layers: Annotated[list[str], ADAPTERS] = field(default_factory=list)
    """The kinds of linear layer that take LoRA, such as q_proj, and by default all."""
    adapt_image_tokens: Annotated[bool, ADAPTERS] = True
    """Whether adapters act on the image's tokens too. If not, the bare model reads each image once for all questions,
    experts and teachers, which is faster. Such an adapter cannot be merged."""
    image_memory_gb: Annotated[float, FREE, NOT_NEGATIVE] = 2.0
    """The memory, on the model's device, for the images that the bare model has read."""
    train_projector: Annotated[bool, ADAPTERS] = False
    """Whether each adapter trains its own copy of the projector between the image encoder and the language model."""
    projector_lr_scale: Annotated[float, TRAINING, POSITIVE] = 0.1
    """The projector's learning rate, as a multiple of run.init_lr."""
    gradient_checkpointing: Annotated[bool, FREE] = False
    """Whether each block runs again in the backward pass, which saves memory."""
    load_in_4bit: Annotated[bool, BINDING] = False
    """Whether the language model's blocks are stored in 4 bits. It needs the extra `4bit`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.pretrained != "", "pretrained is not set")
        require(bool(self.vision_model) == bool(self.projector), "vision_model and model.projector go together")
        require(
            not self.vision_model or self.chat_template != "own",
            "chat_template must be vicuna_v1, as a model that is put together from parts has none of its own",
        )
        require(
            self.adapt_image_tokens or not self.train_projector,
            "train_projector changes the image's tokens, and so needs model.adapt_image_tokens=true",
        )
        require(
            self.image_size is None,
            "image_size does not apply, as the model's own processor sizes the images; see model.image_processor",
        )
        require(
            not self.load_in_4bit or find_spec("bitsandbytes") is not None,
            "load_in_4bit needs bitsandbytes; run pip install bitsandbytes",
        )
