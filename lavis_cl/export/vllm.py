"""Whether vLLM can serve an exported adapter. The rules are read from vLLM 0.36's source, and it was not run.

vLLM takes plain LoRA on LLaVA, Qwen2.5-VL, Qwen3-VL and SmolVLM. For an adapter with a projector, on 4-bit weights or
of another family, export with `--merge`. An adapter on the text alone can be neither served by vLLM nor merged.
"""

from collections.abc import Collection

# By `model_type`: where the language model's layers must be. vLLM checks only the last part of a name, and passes over
# any that is under another prefix. It then serves the base model, without a word.
_LAYERS = {
    "llava": "model.language_model.layers.",
    "qwen2_5_vl": "model.language_model.layers.",
    "qwen3_vl": "model.language_model.layers.",
    "idefics3": "model.text_model.layers.",
    "smolvlm": "model.text_model.layers.",
}
_RANK_LIMITS = (16, 32, 64, 128, 256, 320, 512)  # its default, and the higher values that --max-lora-rank takes
_MERGE = "Export with --merge, and serve that model."


def obstacle(
    model_type: str, names: Collection[str], rank: int, has_copies: bool, is_activated: bool, is_quantized: bool
) -> str | None:
    """Why vLLM would refuse the adapter, or give other answers with it, and what to do. `names` are its tensors'."""
    if is_activated:
        return (
            "vLLM refuses an activated LoRA, and --merge cannot help. Serve the run with lavis-cl serve, or train with "
            "model.adapt_image_tokens=true."
        )
    if has_copies:
        return f"vLLM refuses an adapter that holds a projector. {_MERGE}"
    if rank > _RANK_LIMITS[-1]:
        return f"vLLM refuses a rank above {_RANK_LIMITS[-1]}. {_MERGE}"
    if model_type not in _LAYERS or not all(name.startswith(_LAYERS[model_type]) for name in names):
        return f"vLLM may not find this model's layers by these names, and would then serve the base model. {_MERGE}"
    if is_quantized:
        return f"vLLM would add this adapter to other weights than the 4-bit ones on which it was learned. {_MERGE}"
    return None


def rank_limit(rank: int) -> int | None:
    """For --max-lora-rank."""
    return next((limit for limit in _RANK_LIMITS if rank <= limit), None)
