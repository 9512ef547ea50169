"""Scripts in the style that nvFuser prints, which must run once their import is changed."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fuser import DataType, FusionDefinition


def test_a_layer_norm(device):
    with FusionDefinition() as fd:
        T0 = fd.define_tensor(
            shape=[-1, -1],
            contiguity=[True, True],
            dtype=DataType.Half,
            is_cpu=False,
            stride_order=[1, 0],
        )
        T1 = fd.define_tensor(shape=[-1], contiguity=[True], dtype=DataType.Float, is_cpu=False)
        S2 = fd.define_scalar(None, dtype=DataType.Double)
        T3 = fd.ops.cast(T0, dtype=DataType.Float)
        T4, T5 = fd.ops.var_mean(T3, dims=[1], correction=0, keepdim=False)
        V6 = fd.define_vector([T0.size(0), 1], dtype=DataType.Int)
        T7 = fd.ops.rsqrt(fd.ops.add(fd.ops.broadcast_in_dim(T4, shape=V6, broadcast_dims=[0]), S2))
        T8 = fd.ops.sub(T3, fd.ops.broadcast(T5, is_broadcast_dim=[False, True]))
        T9 = fd.ops.mul(T8, fd.ops.broadcast_in_dim(T7, shape=T0.shape(), broadcast_dims=[0, 1]))
        T10 = fd.ops.mul(T9, fd.ops.broadcast_in_dim(T1, shape=T0.shape(), broadcast_dims=[1]))
        fd.add_output(fd.ops.cast(T10, dtype=DataType.Half))
    x, weight = torch.randn(6, 40, device=device).half(), torch.randn(40, device=device)
    for given in (x, x.T.contiguous().T):  # the hints are wrong for the second
        assert_close(
            fd.execute([given, weight, 1e-5]), [F.layer_norm(x.float(), [40], weight).half()]
        )
    assert len(fd.compile([x, weight, 1e-5], target="cpu")) == 1


def test_splitting_heads_and_a_softmax(device):
    inputs = [torch.randn(8, 36, device=device)]
    with FusionDefinition() as fd:
        T0 = fd.from_pytorch(inputs[0])
        T1 = fd.ops.slice(
            T0, start_indices=[0, 12], end_indices=[8, 24], strides=[1, 1], manual_normalization=0
        )
        S2 = fd.define_scalar(2, dtype=DataType.Int)
        V3 = fd.define_vector([S2, 4, 3, 4], dtype=DataType.Int)
        T4 = fd.ops.permute(fd.ops.reshape(T1, new_shape=V3), dims=[0, 2, 1, 3])
        T5 = fd.ops.mul(T4, fd.define_scalar(0.5, dtype=DataType.Double))
        T6 = fd.ops.max(T5, dims=[3], keepdim=True, dtype=DataType.Null)
        T7 = fd.ops.exp(fd.ops.sub(T5, T6))
        T8 = fd.ops.sum(T7, axes=[3], keepdim=False, dtype=DataType.Null)
        T9 = fd.ops.broadcast_in_dim(T8, shape=[2, 3, 4, 4], broadcast_dims=[0, 1, 2])
        fd.add_output(fd.ops.mul(T7, fd.ops.reciprocal(T9)), stride_order=[3, 2, 1, 0])
        fd.add_output(fd.ops.squeeze(T9, dims=[3], squeeze_expanded=True))
    scaled = inputs[0][:, 12:24].reshape(2, 4, 3, 4).transpose(1, 2) * 0.5
    weights, totals = fd.execute(inputs)
    assert_close(weights, scaled.softmax(-1).contiguous(), check_stride=True)
    assert_close(totals, (scaled - scaled.amax(-1, True)).exp().sum(-1))


def test_resizes_indices_and_a_shape_that_arrives_with_the_call(device):
    with FusionDefinition() as fd:
        T0 = fd.define_tensor([4, 6], [True, True])
        T1 = fd.define_tensor(shape=[-1], contiguity=True, dtype=DataType.Int)
        V2 = fd.define_vector(size=2)
        S3 = fd.define_scalar(1.0)
        T4 = fd.ops.pad(T0, [1, -1], S3)
        T5 = fd.ops.full(shape=[4, 2], fill_value=S3, dtype=DataType.Float)
        T6 = fd.ops.cat([T4, T5], dim=-1, manual_padding=0)
        T7 = fd.ops.iota(fd.define_scalar(8), None, None, dtype=DataType.Int)
        fd.add_output(fd.ops.reshape(fd.ops.add(T6, T7), V2))
        fd.add_output(fd.ops.index_select(T0, T1, dim=0))
        fd.add_output(fd.ops.gather(T7, T1, 0))
    x, index = torch.randn(4, 6, device=device), torch.tensor([3, 1], device=device)
    joined = F.pad(x[:, :-1], [1, 2], value=1.0) + torch.arange(8, device=device)
    for shape in ([2, 16], [-1, 4]):
        assert_close(fd.execute([x, index, shape]), [joined.reshape(shape), x[index], index])
