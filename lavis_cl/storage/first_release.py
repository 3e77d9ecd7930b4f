"""What version 0.1 knew of its own runs and did not store. These are facts about a past release."""

from typing import Any

_ROLES = {
    "scoring": "model.model_type model.decoding model.max_text_tokens",
    "adapters": "model.lora.rank model.lora.scale model.adapter_placement model.adapt_image_encoder",
    "training": "run model.method model.lora.dropout",
    "recorded": """
        datasets model.note model.pretrained model.vit_weights model.t5_model model.opt_model model.tokenizer
        run.seed run.eval_split run.shuffled_control run.score_experts run.batch_size_eval run.device run.precision
        run.task run.runner run.accum_grad_iters run.global_batch_size
    """,
    "free": """
        run.output_dir run.continue_from run.num_workers run.tensorboard run.feature_cache_gb run.checkpoint_minutes
        run.checkpoint_steps run.keep_checkpoints
    """,
}
_PLACES = "root images cache_dir images_per_shard train_file test_file compositional_file compositional_images"
# It had no key for these, and always ran so.
UNSTATED = [
    ("model.qformer_fp32", False),
    ("model.summary", "input"),
    ("model.adapt_all_layers", False),
    ("model.train_answer_head", False),
    ("model.method.give_away", 0.01),
    ("model.pad_to_square", False),
    ("model.chat_template", "own"),
    ("model.max_conversation_tokens", 2048),
    ("run.validate_steps", None),
    ("run.keep_best_step", False),
    ("run.adam_epsilon", 1e-8),
    ("run.score_future", False),
]
_PRESETS = {"dual_moe_plus": "dual_moe"}


def with_roles(results: Any) -> Any:
    """The content of a `results.json`, with the fields that later versions store."""
    try:
        if "roles" in results:
            return results
        roles = {key: role for role, keys in _ROLES.items() for key in keys.split()}
        roles |= {f"model.{key}": "recorded" for key in results["backbone"]["weights"]}
        roles |= {f"datasets.{name}.{key}": "free" for name in results["config"]["datasets"] for key in _PLACES.split()}
        return results | {"roles": roles, "preset_of": _PRESETS.get(results["method"]["name"])}
    except (KeyError, TypeError):  # validation then names what is wrong
        return results
