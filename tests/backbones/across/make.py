"""Stores, beside this file, what the LAVIS stack computes for a few small models. Both stacks are tested against it.

Run it on the LAVIS stack, from the checkout: python -m tests.backbones.across.make
"""

import hashlib
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from lavis_cl.backbones.base import Decoding
from lavis_cl.methods.gab import PairDecoding
from lavis_cl.stack import HAS_LAVIS
from tests.small_models import build

HERE = Path(__file__).parent
TINY = {"arch": "blip2_t5_cl", "model_type": "tiny"}
MODELS = {
    "tiny": TINY,
    "tiny_resized": TINY | {"image_size": 96},
    "random": TINY | {"random_weights": True, "t5_config": {"d_ff": 32}},
    "hub_t5": {"arch": "blip2_t5_cl", "model_type": "hf_flant5xl", "pretrained": str(HERE.parent / "hub/t5")},
    "hub_opt": {"arch": "blip2_opt_cl", "model_type": "hf_opt2.7b", "pretrained": str(HERE.parent / "hub/opt")},
}
DECODINGS = {
    "greedy": Decoding(num_beams=1),
    **{f"{n} beams, {penalty:+}": Decoding(n, penalty, max_new_tokens=6) for n in (3, 5) for penalty in (-1, 1)},
    "no repeats": PairDecoding(max_new_tokens=6),
}
PROMPTS = [
    "Question: why? Short answer:",
    "Question: what color is the thing at the top left? Short answer:",
    "Question: how many red squares are there? Short answer:",
    "a",
]
ANSWERS = ["top left", "red", "2", "no"]


@torch.no_grad()
def measure(section, samples=16):
    """What must be equal, and the logits of the real tokens. They come from a model with an adapter in every place."""
    size = section.get("image_size", 64 if section["model_type"] == "tiny" else 42)
    backbone = build(section, image_size=size, adapter_placement="both", lora={"rank": 2, "scale": 1.0}).backbone
    torch.manual_seed(0)
    backbone.adapters.add("a")
    parameters = backbone.adapters.parameters("a")
    exact = {
        "fingerprint": backbone.fingerprint,
        "adapter_keys_sha1": hashlib.sha1(" ".join(parameters).encode()).hexdigest(),
        "adapter_start": [round(value, 5) for value in backbone.adapters.vector("a")[::499].tolist()[:40]],
    }
    torch.manual_seed(1)
    for parameter in parameters.values():
        parameter.uniform_(-0.15, 0.15)
    pixels = (4 * torch.rand(samples, 3, 2, 2) - 2).repeat_interleave(size // 2, 2).repeat_interleave(size // 2, 3)
    features = backbone.encode_images(pixels)
    with backbone.adapters.use("a"):
        found = backbone.decode(backbone.encode_prompts(features[:4], PROMPTS), ANSWERS)
        fused = backbone.encode_prompts(features, PROMPTS * (samples // 4))
        exact["answers"] = {name: backbone.generate_texts(fused, decoding) for name, decoding in DECODINGS.items()}
    return exact, found.logits[found.mask.bool()]


if __name__ == "__main__":
    assert HAS_LAVIS
    measured = {name: measure(section) for name, section in MODELS.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(exact)}" for name, (exact, _) in measured.items())
    (HERE / "exact.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    save_file({name: logits for name, (_, logits) in measured.items()}, HERE / "logits.safetensors")
