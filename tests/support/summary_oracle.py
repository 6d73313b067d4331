"""Summary decode from its definition, in float64. It shares no code with any provider."""

import math

import torch

from tests.support import oracle


def estimated_keys(k, block_size):
    """What the summaries make of `[whole blocks of keys, kv_heads, dim]`: each key's nearest of four levels."""
    blocks = k.float().unflatten(0, (-1, block_size))
    centre = ((blocks.amin(1, True) + blocks.amax(1, True)) / 2).to(torch.float8_e4m3fn).float()
    step = ((blocks - centre).abs().amax(1, True) * 0.2375).clamp(min=2**-14).to(torch.float8_e5m2).float()
    levels = torch.stack([centre + level * step for level in (1, -1, 4, -4)]).expand(-1, *blocks.shape)
    return levels.gather(0, (levels - blocks).abs().argmin(0, keepdim=True))[0].flatten(0, 1).double()


def shares(spec, q, k, sinks=None):
    """`[kv_heads, blocks]`: the estimated attention to every block but the last, summed over a KV head's group."""
    size, group = spec.summary.block_size, spec.num_q_heads // spec.num_kv_heads
    scored = (len(k) - 1) // size * size
    keys = torch.cat([estimated_keys(k[:scored], size), k[scored:]])
    scores = spec.scale * torch.einsum("hd,khd->hk", q.double(), keys.repeat_interleave(group, 1))
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    sink = torch.full_like(scores[:, :1], -math.inf) if sinks is None else sinks.double()[:, None]
    weights = torch.cat([scores[:, :scored], sink], 1).softmax(1)[:, :scored]
    return weights.reshape(spec.num_kv_heads, group, -1, size).sum((1, 3))


def window(summary, kv_len):
    size = summary.block_size
    return set(range(max(kv_len - summary.local_window, 0) // size, math.ceil(kv_len / size)))


def attend(spec, q, k, v, blocks, sinks=None):
    """One token, `[q_heads, dim]`, where KV head `h` sees the set of blocks `blocks[h]`. Returns (out, lse)."""
    group, results = spec.num_q_heads // spec.num_kv_heads, []
    for head, own in enumerate(blocks):
        keys = [key for key in range(len(k)) if key // spec.summary.block_size in own]
        heads = slice(head * group, (head + 1) * group)
        options = {"scale": spec.scale, "soft_cap": spec.soft_cap, "sinks": None if sinks is None else sinks[heads]}
        results.append(oracle.attend(q[None, heads], k[keys, head, None], v[keys, head, None], **options))
    return tuple(torch.cat(parts, 1)[0] for parts in zip(*results, strict=True))


def check_choice(spec, q, k, blocks, sinks=None, slack=0.0):
    """The blocks fill the budget, hold the forced ones, and beat all the others to within a relative `slack`."""
    summary, estimates = spec.summary, shares(spec, q, k, sinks).tolist()
    forced = {0} | window(summary, len(k))
    for listed, share in zip(blocks, estimates, strict=True):
        assert listed == sorted(set(listed))
        assert len(listed) == math.ceil(summary.budget / summary.block_size)
        assert forced <= set(listed) <= set(range(math.ceil(len(k) / summary.block_size)))
        best_left = max(share[block] for block in range(len(share)) if block not in listed)
        assert all(share[block] >= best_left * (1 - slack) for block in set(listed) - forced)
