"""One adapter of a checkpoint, as a folder that peft loads."""

from pathlib import Path

from peft.utils import SAFETENSORS_WEIGHTS_NAME

from lavis_cl.backbones.adapters import LoraSettings
from lavis_cl.errors import UserError, unknown
from lavis_cl.files import replacing, tensor_bytes
from lavis_cl.methods.dual_moe import vqa, vqg
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.models.registry import model_class

NAMINGS = ("lavis", "transformers")


def export_adapter(run: Path, name: str, out: Path, writer: bool = False, names: str = "lavis") -> None:
    """`name` is a task, for its expert's adapter that answers or with `writer` writes, or else an adapter's own name.
    `names` says in whose model the layers are to be found."""
    checkpoint = Checkpoint.find(run)
    adapters = checkpoint.adapters()
    role = vqg if writer else vqa
    experts = {task: role(index) for index, task in enumerate(checkpoint.tasks) if role(index) in adapters}
    if not adapters:
        raise UserError(f"{checkpoint.folder} holds no LoRA adapter: its method's layers are of another kind")
    if name not in experts and (writer or name not in adapters):
        raise unknown("expert", name, experts) if experts else unknown("adapter", name, adapters)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already; choose another --out")

    model, tensors = checkpoint.about["model"], adapters[experts.get(name, name)]
    if names == "transformers":
        rename = model_class(model["arch"]).BACKBONE.transformers_name
        tensors = {rename(key): tensor for key, tensor in tensors.items()}
    config = LoraSettings(**model["lora"]).for_peft(sorted({key.rsplit(".", 2)[0] for key in tensors}))
    config.inference_mode = True
    with replacing(out) as folder:
        config.save_pretrained(folder)
        weights = tensor_bytes({f"base_model.model.{key}": tensor for key, tensor in tensors.items()})
        (folder / SAFETENSORS_WEIGHTS_NAME).write_bytes(weights)
