from unittest.mock import patch

import pytest
import torch

from lavis_cl.errors import UserError
from lavis_cl.models.devices import choose_dtype


@pytest.mark.parametrize(
    ("device", "capability", "dtype"),
    [("cpu", (9, 0), torch.float32), ("cuda", (7, 5), torch.float32), ("cuda", (8, 0), torch.bfloat16)],
)
def test_precision_follows_the_device(device, capability, dtype):
    with patch("torch.cuda.get_device_capability", return_value=capability):
        assert choose_dtype("auto", torch.device(device)) == dtype


def test_bf16_is_refused_on_a_gpu_without_it():
    with patch("torch.cuda.get_device_capability", return_value=(7, 0)), pytest.raises(UserError, match="no bf16"):
        choose_dtype("bf16", torch.device("cuda"))
