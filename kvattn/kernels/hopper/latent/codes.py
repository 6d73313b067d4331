"""The products for few heads and an fp8 cache. Transposed, they take their keys from registers.

So each role widens the codes as it reads them, and shared memory holds twice the tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from kvattn.kernels.hopper.compat import barrier, reinterpret
from kvattn.kernels.hopper.latent import products
from kvattn.kernels.hopper.latent.channels import WARPS, Channels, as_matrix, key_slabs, own_rows
from kvattn.kernels.hopper.maps import tile_layout
from kvattn.kernels.hopper.registers import pair_up, widening
from kvattn.kernels.hopper.ring import slot
from kvattn.kernels.tiles import fp8
from kvattn.kernels.tiles.formats.ds_mla import GROUP

_QUERIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS.value, 1], [1, 0]))


@gluon.jit
def fit_queries(channels: Channels, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """In place, as `fp8.fit_queries` does, and in the order in which codes are read. Return the rows' divisors."""
    size = gl.full([T.rows], 0, gl.float32, gl.SliceLayout(1, _QUERIES))
    if V.tail_dim and not V.ds_mla:
        size = fp8.row_sizes(_load_queries(own_rows(channels.q_tail.index(0), T), V))
    for half in range(2):
        size = gl.maximum(size, fp8.row_sizes(_load_queries(own_rows(channels.q.tiles.index(half), T), V)))
    for half in range(2):
        _divide(own_rows(channels.q.tiles.index(half), T), size, V)
    if V.tail_dim and not V.ds_mla:
        _divide(own_rows(channels.q_tail.index(0), T), size, V)
    fence_async_shared()
    barrier()
    return size


@gluon.jit
def _load_queries(slab: gl.shared_memory_descriptor, V: gl.constexpr) -> gl.tensor:
    return slab.load(_QUERIES).to(gl.bfloat16 if V.bf16 else gl.float16, bitcast=True).to(gl.float32)


@gluon.jit
def _divide(slab: gl.shared_memory_descriptor, size: gl.tensor, V: gl.constexpr) -> None:
    slab.store(pair_up(fp8.divide_queries(_load_queries(slab, V), size)))


@gluon.jit
def score(
    channels: Channels, n: gl.tensor, first: gl.tensor, size: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """Tile `n`'s products with the fitted queries, whose slot is `first`."""
    layout: gl.constexpr = products.layout(T.rows)
    HALF: gl.constexpr = V.value_dim // 2
    RUN: gl.constexpr = GROUP if V.ds_mla else 64  # channels at a time
    RUNS: gl.constexpr = V.value_dim // RUN
    ALL: gl.constexpr = RUNS + (V.tail_dim > 0)
    DEPTH: gl.constexpr = 1 if V.ds_mla else 2  # products that may be under way while a run is widened
    slabs, zeros = key_slabs(channels, n), gl.full([T.keys, T.rows], 0, gl.float32, layout)
    sums, pending, operands = zeros, zeros, ()
    for run in gl.static_range(ALL):
        keys = _load_run(slabs, run, RUN, layout, V)
        if run < RUNS:
            q = channels.q.tiles.index(first + run * RUN // HALF).slice(run * RUN % HALF, RUN, 1)
        else:
            q = channels.q_tail.index(first)
        if V.ds_mla:  # each group has a scale of its own
            started = warpgroup_mma(keys, own_rows(q, T).permute((1, 0)), zeros, use_acc=False, is_async=True)
            if run > 0:
                scale = _scales(channels, n, run - 1).load(layout)
                sums += warpgroup_mma_wait(1, deps=(pending, operands[run - 1]))[0] * scale
        else:
            started = warpgroup_mma(keys, own_rows(q, T).permute((1, 0)), pending, use_acc=run > 0, is_async=True)
            if run >= DEPTH:
                warpgroup_mma_wait(DEPTH, deps=(operands[run - DEPTH],))
        pending, operands = started, operands + (keys,)  # type: ignore[assignment]
    last = warpgroup_mma_wait(0, deps=(pending, operands[ALL - 1], operands[ALL - DEPTH]))[0]
    if V.ds_mla:  # the queries' tail was not divided
        sums += last * gl.convert_layout(1.0 / size, gl.SliceLayout(0, layout), assert_trivial=True)[None, :]
    else:
        sums = last
    return sums.permute((1, 0))


@gluon.jit
def _load_run(slabs: gl.tuple, RUN: gl.constexpr, SIZE: gl.constexpr, SUMS: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    HALF: gl.constexpr = V.value_dim // 2
    tile = as_matrix(slabs[RUN * SIZE // HALF])
    if RUN * SIZE < V.value_dim:
        tile = tile.slice(RUN * SIZE % HALF, SIZE, 1)
    keys = tile.load(gl.DotOperandLayout(0, SUMS, 32 // tile.dtype.primitive_bitwidth))
    if keys.dtype == gl.uint8:
        keys = pair_up(gl.inline_asm_elementwise(widening(V), "=r,=r,r", [keys], gl.float16, True, 4))
    return gl.convert_layout(keys, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def _scales(channels: Channels, n: gl.tensor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    return channels.scales.index(slot(channels.k, n)).slice(GROUP, 1, 1)


@gluon.jit
def load_values(channels: Channels, n: gl.tensor, HALF: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """`[channels, keys]`. Shared memory transposes only pairs of codes, so each group has its even channels first."""
    layout: gl.constexpr = gl.DotOperandLayout(0, products.layout(T.rows), 2)
    WORDS: gl.constexpr = V.value_dim // 4
    GROUPS: gl.constexpr = 2 * WORDS // GROUP
    words = reinterpret(key_slabs(channels, n)[HALF], gl.uint16, [T.keys, WORDS], tile_layout(WORDS, 16, 2))
    groups: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        pairs = words.slice(group * GROUP // 2, GROUP // 2, 1).permute((1, 0)).load(layout)
        values = _stack(fp8.widen_byte(pairs, 0, V), fp8.widen_byte(pairs, 1, V))
        if V.ds_mla:
            scales = _scales(channels, n, HALF * GROUPS + group).permute((1, 0)).load(layout)
            values = (values.to(gl.float32) * scales).to(gl.bfloat16)
        groups = groups + (values,)
    return groups[0] if GROUPS == 1 else _stack(groups[0], groups[1])


@gluon.jit
def add_values(sums: gl.tensor, weights: gl.shared_memory_descriptor, values: gl.tensor) -> gl.tensor:
    return warpgroup_mma(values, weights.permute((1, 0)), products.transposed(sums)).permute((1, 0))


@gluon.jit
def in_order(sums: gl.tensor) -> gl.tensor:
    """Undo the order of `load_values`."""
    grouped = sums.reshape([sums.shape[0], sums.shape[1] // GROUP, 2, GROUP // 2])
    return grouped.permute((0, 1, 3, 2)).reshape(sums.shape)


@gluon.jit
def _stack(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    both = gl.join(a, b).permute((2, 0, 1)).reshape([2 * a.shape[0], a.shape[1]])
    return gl.convert_layout(both, a.type.layout, assert_trivial=True)
