"""The parts that both models are made of. B is the batch, T the length, H heads, Q their size."""

from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainworthy.models.config import ModelConfig
from trainworthy.models.norm import rms_norm

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each [T, 1, Q]

_SDPA_SHARES_HEADS = "enable_gqa" in str(
    torch.ops.aten.scaled_dot_product_attention.default._schema
)
_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
# torch's CPU kernel leaves out masked keys only in whole blocks (FlashAttentionKernel.cpp).
_CPU_KEY_BLOCK = 512
_BAND = 128  # queries


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def rotation(seq_len: int, head_dim: int, base: float, device: torch.device) -> Rotation:
    """Made for each pass, in fp32: a stored table would limit T, and `.to(bf16)` would blur it."""
    rates = base ** -(torch.arange(0, head_dim, 2, device=device, dtype=torch.float32) / head_dim)
    angles = torch.arange(seq_len, device=device, dtype=torch.float32)[:, None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns element i of each head with element i + Q/2, as transformers pairs them."""
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, -1), sin.to(x.dtype))


def only_backend(name: str) -> AbstractContextManager[object]:
    """A context in which SDPA must use this backend. Any other name leaves the choice to torch."""
    return sdpa_kernel(_BACKENDS[name]) if name in _BACKENDS else nullcontext()


class Attention(nn.Module):
    """Causal attention with rotary positions, in which groups of queries share keys and values."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.q_proj = linear(config.hidden, config.heads * config.head_dim)
        self.k_proj = linear(config.hidden, config.kv_heads * config.head_dim)
        self.v_proj = linear(config.hidden, config.kv_heads * config.head_dim)
        self.o_proj = linear(config.heads * config.head_dim, config.hidden)

    def forward(self, x: Tensor, turn: Rotation) -> Tensor:
        heads = (-1, self.config.head_dim)
        q = rotate(self.q_proj(x).unflatten(-1, heads), *turn)  # [B, T, H, Q]
        k = rotate(self.k_proj(x).unflatten(-1, heads), *turn)
        v = self.v_proj(x).unflatten(-1, heads)
        if self.config.qk_norm:
            q, k = rms_norm(q).to(v.dtype), rms_norm(k).to(v.dtype)
        mixed = self._attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        group = self.config.heads // self.config.kv_heads
        if group > 1 and not self._can_share_heads(q):
            k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
        sharing: dict[str, Any] = {"enable_gqa": True} if group > 1 else {}
        if self.config.attention == "sdpa" and _gains_from_bands(q):
            return _attend_in_bands(q, k, v, **sharing)
        with only_backend(self.config.attention):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, **sharing)

    def _can_share_heads(self, q: Tensor) -> bool:
        """On CUDA the flash kernels can. Without them, sharing falls to math and its T² memory."""
        major = cuda_major_version(q)
        if major is None or not _SDPA_SHARES_HEADS:
            return _SDPA_SHARES_HEADS
        return q.dtype != torch.float32 and major >= 8 and self.config.attention != "efficient"


def _gains_from_bands(q: Tensor) -> bool:
    is_on_cpu = q.is_cpu and cuda_major_version(q) is None  # `fit` traces a GPU on CPU tensors
    return is_on_cpu and 2 * _BAND < q.shape[2] <= _CPU_KEY_BLOCK


def _attend_in_bands(q: Tensor, k: Tensor, v: Tensor, **sharing: Any) -> Tensor:
    """Causal attention in which each band of queries is given only the keys up to its end."""
    seq_len = q.shape[2]
    mask = q.new_full((seq_len, seq_len), -torch.inf).triu_(1)
    bands = []
    for end, queries in zip(count(_BAND, _BAND), q.split(_BAND, 2), strict=False):
        band = functional.scaled_dot_product_attention(
            queries, k[:, :, :end], v[:, :, :end], mask[end - _BAND : end, :end], **sharing
        )
        bands.append(band.transpose(1, 2))  # as the output layer takes them, which spares a copy
    return torch.cat(bands, 1).transpose(1, 2)


def cuda_major_version(x: Tensor) -> int | None:
    """The major compute capability of the tensor's GPU; None on any other device."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else None
