"""The benchmarks by name."""

from lavis_cl.datasets.base import ContinualBuilder
from lavis_cl.datasets.coin import CoINBuilder
from lavis_cl.datasets.custom import CustomBuilder
from lavis_cl.datasets.mllm_dcl import MllmDclBuilder
from lavis_cl.datasets.scenes.builder import ScenesBuilder
from lavis_cl.datasets.ucit import UCITBuilder
from lavis_cl.datasets.uco_gqa import UCoGQABuilder
from lavis_cl.datasets.uco_vqa import UCoVQABuilder
from lavis_cl.datasets.vqacl import VQACLBuilder

_BUILDERS: list[type[ContinualBuilder]] = [CustomBuilder, ScenesBuilder, UCoGQABuilder, UCoVQABuilder, VQACLBuilder]
_BUILDERS += [CoINBuilder, MllmDclBuilder, UCITBuilder]
BUILDERS = {builder.NAME: builder for builder in _BUILDERS}
