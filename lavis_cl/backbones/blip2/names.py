"""What LAVIS and transformers call the parts of BLIP-2. `language` is `t5` or `opt`."""

from lavis_cl.backbones.hub import renamed, vision_renamed

# The Q-Former's sizes: LAVIS's key -> transformers'.
QFORMER_SIZES = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "hidden_act": "hidden_act",
    "layer_norm_eps": "layer_norm_eps",
    "cross_attention_freq": "cross_attention_frequency",
}


def _names(language: str) -> tuple[tuple[str, str], ...]:
    """Hugging Face's name -> LAVIS's, apart from the ViT's."""
    return (
        ("vision_model.post_layernorm", "ln_vision"),
        ("qformer.layernorm", "Qformer.bert.embeddings.LayerNorm"),
        ("qformer.", "Qformer.bert."),
        ("attention.attention.", "attention.self."),
        ("language_projection.", f"{language}_proj."),
        ("language_model.", f"{language}_model."),
    )


def lavis_name(name: str, language: str) -> str:
    """Of any layer or tensor in transformers' model."""
    return vision_renamed(renamed(name, _names(language)))


def hub_name(name: str, language: str) -> str:
    """Of a layer in LAVIS's model that takes adapters."""
    return renamed(name, ((ours, theirs) for theirs, ours in _names(language)))
