"""Attention from its definition, in float64. It shares no code with any provider."""

import math

import torch


def rotate(x, positions, theta, dim=None, interleaved=False, last=False):
    """Rotate `[tokens, heads, channels]`, treating each pair as a complex number."""
    x = x.double().clone()
    dim = dim or x.shape[-1]
    if last:
        return torch.cat([x[..., :-dim], rotate(x[..., -dim:], positions, theta, dim, interleaved)], -1)
    first, second = (slice(0, dim, 2), slice(1, dim, 2)) if interleaved else (slice(dim // 2), slice(dim // 2, dim))
    speeds = torch.tensor([theta ** (-2 * pair / dim) for pair in range(dim // 2)], dtype=torch.float64)
    angles = (torch.as_tensor(positions, dtype=torch.float64).cpu()[:, None, None] * speeds).to(x.device)
    turned = torch.complex(x[..., first], x[..., second]) * torch.complex(angles.cos(), angles.sin())
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def paths(parents):
    """For each token of a tree, the tokens from its root down to itself."""
    found = []
    for token, parent in enumerate(parents):
        found.append([*(found[parent] if parent >= 0 else []), token])
    return found


def attend(
    q, k, v, *, scale, causal=True, window=None, soft_cap=None, sinks=None, slopes=None, mask=None, parents=None,
    chunk=None, spans=(), picked=None,
):  # fmt: skip
    """One request: q is `[q_len, q_heads, dim]`, k and v `[kv_len, kv_heads, dim]`. Returns (out, lse)."""
    q, k, v = q.double(), k.double(), v.double()
    (q_len, heads, _), kv_len = q.shape, len(k)
    j = torch.arange(kv_len, device=q.device)[None, :]
    p = torch.arange(kv_len - q_len, kv_len, device=q.device)[:, None]
    allowed = torch.ones(q_len, kv_len, dtype=torch.bool, device=q.device)
    new = min(q_len, kv_len)
    if parents is not None:
        mask = torch.zeros(q_len, q_len, dtype=torch.bool)
        for row, path in zip(mask, paths(parents), strict=True):
            row[path] = True
        p = kv_len - q_len + mask.to(q.device).sum(1, keepdim=True) - 1
        j[0, kv_len - new :] = p[q_len - new :, 0]
    if mask is not None:
        allowed[:, kv_len - new :] = mask[:, q_len - new : q_len]
    elif causal:
        allowed &= j <= p
    if window is not None:
        allowed &= (j - p).abs() < window
    for start, end in spans:
        allowed |= (start <= p) & (p < j) & (j < end)
    if chunk is not None:
        allowed &= j // chunk == p // chunk
    if picked is not None:
        allowed &= (picked[:, :, None] == torch.arange(kv_len, device=q.device)).any(1)

    out, lse = q.new_zeros(q_len, heads, v.shape[-1]), q.new_zeros(q_len, heads)
    for head in range(heads):
        kv_head = head // (heads // k.shape[1])
        scores = scale * q[:, head] @ k[:, kv_head].T
        if soft_cap is not None:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        if slopes is not None:
            scores = scores + slopes[head].double() * (j - p)
        sink = q.new_full((q_len, 1), -math.inf) if sinks is None else sinks[head].double().expand(q_len, 1)
        logits = torch.cat([scores.masked_fill(~allowed, -math.inf), sink], 1)
        lse[:, head] = logits.logsumexp(1)
        weights = logits.softmax(1).masked_fill(lse[:, head, None] == -math.inf, 0)
        out[:, head] = weights[:, :-1] @ v[:, kv_head]
    return out, lse
