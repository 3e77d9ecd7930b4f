"""One adapter of a checkpoint, as a folder that peft loads."""

import logging
from pathlib import Path

from peft.utils import SAFETENSORS_WEIGHTS_NAME

from lavis_cl.backbones.adapters import LoraSettings
from lavis_cl.errors import UserError, unknown
from lavis_cl.files import replacing, tensor_bytes
from lavis_cl.methods.dual_moe import vqa, vqg
from lavis_cl.methods.registry import METHODS
from lavis_cl.methods.vanilla import Vanilla
from lavis_cl.models.checkpoint import Checkpoint
from lavis_cl.models.registry import model_class

NAMINGS = ("lavis", "transformers")
logger = logging.getLogger(__name__)


def export_adapter(run: Path, name: str | None, out: Path, writer: bool = False, names: str = "lavis") -> None:
    """`name` is a task, for its expert's adapter that answers or with `writer` writes, or else an adapter's own name.
    By default it is the one that the method answers with. `names` says in whose model the layers are to be found."""
    checkpoint = Checkpoint.find(run)
    adapters = checkpoint.adapters()
    role = vqg if writer else vqa
    experts = {task: role(index) for index, task in enumerate(checkpoint.tasks) if role(index) in adapters}
    if not adapters:
        raise UserError(f"{checkpoint.folder} holds no LoRA adapter: its method's layers are of another kind")
    method = METHODS.get(checkpoint.about["model"]["method"]["name"])
    answering = method.answers_with if method and issubclass(method, Vanilla) else None
    if not (name := name or answering):
        raise UserError(f"name what to export: {', '.join(experts or adapters)}")
    if name not in experts and (writer or name not in adapters):
        raise unknown("expert", name, experts) if experts else unknown("adapter", name, adapters)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already; choose another --out")

    is_whole = method and name == answering and method.answer is Vanilla.answer
    if not is_whole and name not in {*experts, *experts.values()}:
        logger.warning("The method does not answer with '%s' alone, so the run's scores do not hold for it.", name)

    model, tensors = checkpoint.about["model"], adapters[experts.get(name, name)]
    if names == "transformers":
        rename = model_class(model["arch"]).BACKBONE.transformers_name
        tensors = {rename(key): tensor for key, tensor in tensors.items()}
    config = LoraSettings(**model["lora"]).for_peft(sorted({key.rsplit(".", 2)[0] for key in tensors}))
    config.inference_mode = True
    with replacing(out.resolve()) as folder:
        config.save_pretrained(folder)
        weights = tensor_bytes({f"base_model.model.{key}": tensor for key, tensor in tensors.items()})
        (folder / SAFETENSORS_WEIGHTS_NAME).write_bytes(weights)
