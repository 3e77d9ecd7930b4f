"""Dark experience replay, DER and DER++ (Buzzega et al., NeurIPS 2020).

A reservoir keeps each sample with the logits that the model gave it when it went in.

    DER:    L = CE(current) + alpha * MSE(logits now, stored logits)
    DER++:  L = that + beta * CE(a second batch from the buffer)

Logits are stored in fp16. With BLIP-2's vocabulary, a full buffer adds about 1.3 GB to each checkpoint.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lavis_cl.backbones.base import TokenLogits, up_to_last
from lavis_cl.config.roles import TRAINING
from lavis_cl.config.settings import NOT_NEGATIVE, POSITIVE
from lavis_cl.methods.base import Batch, Loss, Step
from lavis_cl.methods.parts.losses import squared_error
from lavis_cl.methods.parts.replay import Replay, ReplaySettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER


@dataclass
class DERSettings(ReplaySettings):
    alpha: Annotated[float, TRAINING, NOT_NEGATIVE] = 0.3
    """The weight of the loss that matches the stored logits."""
    top_k: Annotated[int | None, TRAINING, POSITIVE] = None
    """How many of the largest logits are stored at each position. By default all are."""


@dataclass
class DERPlusPlusSettings(DERSettings):
    alpha: Annotated[float, TRAINING] = 0.1
    beta: Annotated[float, TRAINING, NOT_NEGATIVE] = 0.5
    """The weight of the answer loss on a second replayed batch."""


@register_method("der")
class DER(Replay):
    Settings = DERSettings
    settings: DERSettings

    def loss(self, batch: Batch) -> Loss:
        predicted = self.predict(ADAPTER, batch)
        loss = Loss(self._to_store(predicted), answer=batch.cross_entropy(predicted).mean())
        if self.memory:
            loss += Loss(logits=self.settings.alpha * self._logit_error(batch))
        return loss

    def after_step(self, step: Step) -> None:
        self.add_to_reservoir(step.records, step.notes)

    def _to_store(self, predicted: TokenLogits) -> list[dict[str, Tensor]]:
        """With the target's tokens: an answer drawn anew would not line up with the stored positions."""
        logits = predicted.logits.detach()
        # A conversation's later questions are read and not matched. Their ids are stored as negative numbers.
        columns = {
            "targets": predicted.targets.where(predicted.mask.bool(), ~predicted.targets),
            "logits": logits.half(),
        }
        if self.settings.top_k:
            values, indices = logits.topk(min(self.settings.top_k, logits.shape[-1]))
            columns |= {"logits": values.half(), "indices": indices.int()}
        return [
            {name: column[row, :length].to("cpu", copy=True) for name, column in columns.items()}
            for row, length in enumerate(up_to_last(predicted.mask).sum(1).tolist())
        ]

    def _logit_error(self, batch: Batch) -> Tensor:
        items, weight = self.draw(batch)
        old = self.task.load([item.sample for item in items])
        rows = [item.tensors | {"mask": (item.tensors["targets"] >= 0).long()} for item in items]
        stored = {name: pad_sequence([row[name] for row in rows], True).to(self.backbone.device) for name in rows[0]}
        with self.using(ADAPTER):
            encoded = self.backbone.encode_questions(old.features, old.questions)
            ids = torch.where(stored["targets"] < 0, ~stored["targets"], stored["targets"])
            logits = self.backbone.decode_tokens(encoded, ids, stored["mask"]).logits
        if "indices" in stored:
            logits = logits.gather(-1, stored["indices"].long())
        return weight * squared_error(stored["logits"], logits, stored["mask"])


@register_method("derpp")
class DERPlusPlus(DER):
    Settings = DERPlusPlusSettings
    settings: DERPlusPlusSettings

    def loss(self, batch: Batch) -> Loss:
        if not self.memory:
            return super().loss(batch)
        old, weight = self.replay_batch(batch)
        return super().loss(batch) + Loss(replay=self.settings.beta * weight * self.answer_loss(ADAPTER, old))
