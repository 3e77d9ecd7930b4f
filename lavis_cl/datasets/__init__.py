"""Users' files -> records -> tasks -> webdataset shards. Importing this registers the builders."""

from lavis_cl.datasets import custom, uco_gqa, uco_vqa, vqacl
from lavis_cl.datasets.scenes import builder

__all__ = ["builder", "custom", "uco_gqa", "uco_vqa", "vqacl"]
