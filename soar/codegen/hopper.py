"""What the Gluon templates share: rings of blocks in shared memory, and the names that differ between Tritons.

A ring is its barriers. Turn t uses stage t % stages of the blocks that go with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # among the warps that run one function
start_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
view = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gluon.jit
def make_ring(stages: gl.constexpr) -> tuple:
    """Returns two barriers for each stage: one for "filled", and one that both groups of readers pass for "free"."""
    filled = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    return filled, free


@gluon.jit
def claim(ring: gl.tuple, turn: gl.tensor) -> tuple:
    """Waits until the turn's stage is free. Returns the stage, and the barrier that says when it is filled."""
    filled, free = ring
    stage = turn % free.shape[0]
    mbarrier.wait(free.index(stage), turn // free.shape[0] & 1 ^ 1)
    return stage, filled.index(stage)


@gluon.jit
def take(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """Waits until the turn's stage is filled, and returns it."""
    filled, _ = ring
    stage = turn % filled.shape[0]
    mbarrier.wait(filled.index(stage), turn // filled.shape[0] & 1)
    return stage


@gluon.jit
def give_back(ring: gl.tuple, turn: gl.tensor) -> None:
    _, free = ring
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(free.index(turn % free.shape[0]))
