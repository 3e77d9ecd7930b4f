"""Memory-aware synapses (Aljundi et al., ECCV 2018).

A weight's importance is the size of the gradient of the mean squared logit. The answer is only the decoder's input.

The penalty so grows with the size of the logits. To judge its strength, compare `penalty` and `answer` in the log.
"""

from torch import Tensor

from lavis_cl.backbones.base import masked_mean
from lavis_cl.methods.base import Batch
from lavis_cl.methods.parts.importance import ImportancePenalty, ImportanceSettings
from lavis_cl.methods.registry import register_method
from lavis_cl.methods.vanilla import ADAPTER


@register_method("mas")
class MAS(ImportancePenalty):
    Settings = ImportanceSettings

    def objective(self, batch: Batch) -> Tensor:
        predicted = self.predict(ADAPTER, batch)
        return masked_mean(predicted.logits.float().square().mean(-1), predicted.mask).mean()

    def measure(self, gradient: Tensor) -> Tensor:
        return gradient.abs()
