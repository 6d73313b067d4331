"""Takes the pieces of `kvattn.kernels.summary.score`. Codes go from shared memory into the products' registers.

A program is one warpgroup with room for one tile. While it works on that, the other programs' are on their way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from kvattn.kernels.hopper.compat import barrier, copy_async
from kvattn.kernels.hopper.maps import tile_layout
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options
from kvattn.kernels.runtime.overlap import await_inputs, read_early, start_next
from kvattn.kernels.runtime.tuning import ScoreSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Matrix, Rows, matrix_row
from kvattn.kernels.schedule import pieces, records
from kvattn.kernels.schedule.records import Piece, Schedule, header, read_piece
from kvattn.kernels.summary import estimate
from kvattn.kernels.summary import score as portable
from kvattn.kernels.summary.columns import any_live, find_columns, store_masses
from kvattn.kernels.summary.views import TILE, Scores, Summaries, find_pages, locate
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.softmax import NEVER

_COPIES = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_NARROW_COPIES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_QUERIES = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


def score(
    gpu: Gpu, v: Variant, settings: ScoreSettings, inputs: Inputs, work: Schedule, summaries: Summaries, scores: Scores
) -> None:
    own = settings._replace(options=Options(maxnreg=settings.shape.registers))
    portable.score(gpu, v, own, inputs, work, summaries, scores, _hopper_score)


@gluon.jit
def _hopper_score(
    q: Rows,
    table: Matrix,
    scale: float,
    work: Schedule,
    summaries: Summaries,
    scores: Scores,
    V: gl.constexpr,
    S: gl.constexpr,
) -> None:
    tile = gl.allocate_shared_memory(gl.uint8, [V.summary_rows, TILE, S.width], tile_layout(S.width, 8, 2))
    # Were these one buffer, ptxas 12.8 would work out its address for one branch, and use that in the other.
    narrow = gl.allocate_shared_memory(gl.float8e4nv, [2 * S.narrow, S.width], tile_layout(S.width, 8, 2))
    wide = gl.allocate_shared_memory(gl.float8e4nv, [2 * S.wide, S.width], tile_layout(S.width, 8, 2))
    read_early(V.overlap)
    chains, first = header(work, records.CHAINS), read_piece(work, gl.program_id(1))
    if chains == 0:
        start_next(V.overlap)
    # Each width has a loop of its own, or what is hoisted out of both would be spilled.
    MEMBERS: gl.constexpr = max(S.narrow // (V.group * V.sparse_len), 1)  # of a narrow piece
    if S.narrow < S.wide and header(work, records.GROUPS) > 0:
        chain, piece = gl.program_id(1), first
        while chain < chains:
            if piece.request.q_len - piece.start > MEMBERS:
                _score_piece(tile, wide, q, table, scale, work, summaries, scores, piece, V, S)
            chain, piece = pieces.next_piece(work, piece, chain, chains)
        first = read_piece(work, gl.program_id(1))
    chain, piece = gl.program_id(1), first
    while chain < chains:
        if piece.request.q_len - piece.start <= MEMBERS:
            _score_piece(tile, narrow, q, table, scale, work, summaries, scores, piece, V, S)
        chain, piece = pieces.next_piece(work, piece, chain, chains)
    if (gl.program_id(0) == 0) & (gl.program_id(1) == 0):
        await_inputs(V.overlap)


@gluon.constexpr_function
def _sums(columns: int) -> gl.NVMMADistributedLayout:
    """A column's two terms are neighbours, which a thread holds both of."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * columns, 32])


@gluon.jit
def _score_piece(
    tile: gl.shared_memory_descriptor,
    queries: gl.shared_memory_descriptor,
    q: Rows,
    table: Matrix,
    scale: gl.tensor,
    work: Schedule,
    summaries: Summaries,
    scores: Scores,
    piece: Piece,
    V: gl.constexpr,
    S: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = queries.shape[0] // 2
    kv_head, first = gl.program_id(0) // S.packs, gl.program_id(0) % S.packs * COLUMNS
    zeros = gl.full([TILE, 2 * COLUMNS], 0, gl.float32, _sums(COLUMNS))
    MASSES: gl.constexpr = estimate.add_terms(zeros).type.layout
    pages, begin, end = matrix_row(table, piece.request.index), piece.begin // V.block_size, piece.end // V.block_size
    copied = gl.arange(0, TILE, gl.SliceLayout(1, _COPIES if S.width > 64 else _NARROW_COPIES))
    page = find_pages(pages, begin + copied, end, V)
    columns = find_columns(work, piece, q, scores, kv_head, first + gl.arange(0, COLUMNS, gl.SliceLayout(0, MASSES)), V)
    term = gl.arange(0, 2 * COLUMNS, gl.SliceLayout(1, _QUERIES))
    terms = find_columns(work, piece, q, scores, kv_head, first + term // 2, V)
    await_inputs(V.overlap)
    if any_live(columns) & (begin < end):
        channel = gl.arange(0, S.width, gl.SliceLayout(0, _QUERIES))[None, :]
        rows = gl.load(terms.query[:, None] + channel, terms.live[:, None] & (channel < V.head_dim), other=0.0)
        _request(tile, summaries, page, begin + copied, kv_head, V)
        page = find_pages(pages, begin + TILE + copied, end, V)
        rows, size = estimate.split_queries(rows, term % 2 == 1, gl.float8e4nv)
        size = gl.convert_layout(gl.max(size.reshape([COLUMNS, 2]), 1), gl.SliceLayout(0, MASSES))[None, :]
        queries.store(rows)
        fence_async_shared()
        for start in range(begin, end, TILE):
            async_copy.wait_group(0)
            barrier()
            masses = _estimate(tile, queries.permute((1, 0)), size * scale, zeros, V, COLUMNS == S.narrow)
            barrier()
            if start + TILE < end:
                _request(tile, summaries, page, start + TILE + copied, kv_head, V)
            page = find_pages(pages, start + 2 * TILE + copied, end, V)
            store_masses(columns, start + gl.arange(0, TILE, gl.SliceLayout(1, MASSES)), masses, V)


@gluon.jit
def _request(
    tile: gl.shared_memory_descriptor,
    summaries: Summaries,
    page: gl.tensor,
    block: gl.tensor,
    kv_head: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Start to copy a tile. A page outside the cache arrives as zeros."""
    starts, present = locate(summaries, page, block, kv_head, V)
    byte = gl.arange(0, tile.shape[2], gl.SliceLayout(0, page.type.layout.parent))[None, :]
    ROWS: gl.constexpr = V.summary_rows
    for row in gl.static_range(ROWS):
        at = starts[:, None] + byte + row * V.summary_width
        copy_async(tile.index(row), at, present[:, None] & (byte < V.summary_width))
    async_copy.commit_group()


@gluon.jit
def _estimate(
    tile: gl.shared_memory_descriptor,
    queries: gl.shared_memory_descriptor,
    scale: gl.tensor,
    zeros: gl.tensor,
    V: gl.constexpr,
    AHEAD: gl.constexpr,
) -> gl.tensor:
    """The log2 of each block's mass, `[TILE, columns]`.

    If registers allow working `AHEAD`, each token is decoded while the one before is multiplied.
    """
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, zeros.type.layout, 4)
    centres, steps = tile.index(0).load(OPERAND).to(gl.float8e4nv, bitcast=True), tile.index(1).load(OPERAND)
    centre = estimate.add_terms(warpgroup_mma(centres, queries, zeros, use_acc=False))
    mass = gl.full_like(centre, NEVER), gl.zeros_like(centre)
    for row in range(V.summary_rows - 2):
        codes, logits = tile.index(2 + row).load(OPERAND), ()
        if AHEAD:
            pending = _multiply(codes, steps, queries, zeros, 0, V)
        for token in gl.static_range(4):
            products = pending if AHEAD else _multiply(codes, steps, queries, zeros, token, V)
            if AHEAD and token < 3:
                pending = _multiply(codes, steps, queries, zeros, token + 1, V)
            products = warpgroup_mma_wait(1 if AHEAD and token < 3 else 0, deps=(products,))
            logit = estimate.logit(centre, estimate.add_terms(products), scale, 4 * row + token, V)
            logits = logits + (logit,)  # type: ignore[assignment]
        mass = estimate.add_logits(mass, logits)
    return estimate.log_of(mass, V)


@gluon.jit
def _multiply(
    codes: gl.tensor,
    steps: gl.tensor,
    queries: gl.shared_memory_descriptor,
    zeros: gl.tensor,
    TOKEN: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    offsets = estimate.offsets(codes, steps, TOKEN, V).to(gl.float8e5, bitcast=True)
    return warpgroup_mma(offsets, queries, zeros, use_acc=False, is_async=True)
