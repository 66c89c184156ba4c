import numpy as np
import torch

from mixpass.runtime.execution.transfer import packed, unpacked


def test_arrays_arrive_whole_and_aligned_in_one_buffer():
    arrays = [
        np.arange(3, dtype=np.int32),
        np.zeros((0, 4), np.int32),
        np.arange(6).reshape(2, 3) << 33,
        np.array([-1], np.int32),
    ]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tensors = unpacked(packed(arrays, device).to(device), arrays)
    torch.testing.assert_close([tensor.cpu() for tensor in tensors], [torch.from_numpy(array) for array in arrays])
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    assert all(tensor.data_ptr() % 16 == 0 for tensor in tensors)
