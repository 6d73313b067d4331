"""Has the two consumers start their products in turn, so that one's run beside the other's exponentials.

That is FlashAttention-3's ping-pong (arXiv 2407.08608). It pays only with narrow heads in long tiles, where the
exponentials take as long as the products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.runtime.overlap import emit

_FIRST_BARRIER = 14  # of sixteen. Triton numbers its own from 0, and takes one for each role.


@gluon.constexpr_function
def _pays(V: gl.constexpr, T: gl.constexpr) -> bool:
    return max(V.head_width, V.value_width) <= 64 and T.keys == 128


@gluon.constexpr_function
def _ptx(action: str, half: int) -> str:
    return f"bar.{action} {_FIRST_BARRIER + half}, 256;"


@gluon.jit
def await_turn(HALF: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> None:
    emit(_ptx("sync", HALF), _pays(V, T))


@gluon.jit
def pass_turn(HALF: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> None:
    """To the other consumer. The second one begins with this."""
    emit(_ptx("arrive", 1 - HALF), _pays(V, T))
