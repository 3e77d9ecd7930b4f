"""Users' files -> records -> tasks -> webdataset shards. Importing this registers the builders."""

from lavis_cl.datasets import uco_gqa, vqacl
from lavis_cl.datasets.scenes import builder

__all__ = ["builder", "uco_gqa", "vqacl"]
