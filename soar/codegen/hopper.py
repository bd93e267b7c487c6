"""What the Gluon templates share: rings of blocks in shared memory, the order of work, and names that vary by Triton.

A ring is its barriers. Turn t uses stage t % stages of the blocks that go with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from soar.codegen import intrinsics

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # among the warps that run one function
start_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
start_gather = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
arrive_when_gathered = async_copy.mbarrier_arrive  # each thread, once its own part has come
view = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
FIRST_SPARE_BARRIER = gl.constexpr(12)  # of 16. Triton takes two, and one for each function that warps specialise in.


@gluon.jit
def make_ring(stages: gl.constexpr, readers: gl.constexpr = 2, writers: gl.constexpr = 1) -> tuple:
    """Returns two barriers for each stage: one that so many arrivals pass for "filled", and one for "free"."""
    filled = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(filled.index(stage), count=writers)
        mbarrier.init(free.index(stage), count=readers)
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


@gluon.jit
def await_tensor_cores(group: gl.constexpr) -> None:
    """Waits until another group of four warps passes them to this one."""
    gl.inline_asm_elementwise(f"bar.sync {FIRST_SPARE_BARRIER + group}, 256;", "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_tensor_cores(group: gl.constexpr) -> None:
    gl.inline_asm_elementwise(f"bar.arrive {FIRST_SPARE_BARRIER + group}, 256;", "=r", [], gl.int32, False, 1)


@gluon.jit
def settle(value: gl.tensor, turn: gl.tensor) -> gl.tensor:
    """Finishes computing a value before anything after this starts."""
    value = intrinsics.finished(value)
    intrinsics.keep_order(turn)
    return value


@gluon.constexpr_function
def _rescaling(count: int) -> tuple[str, str]:
    """Returns the code and its constraints. A thread's values 0 and 2 lie in the two rows that it has of a product."""
    factors = 2 * count  # after the results and the values, which share their registers
    products = "".join(f"mul.f32 ${each}, ${each}, ${factors + each}; " for each in range(count))
    code = f"""{{ .reg .pred changes; setp.neu.f32 changes, ${factors}, 1.0;
        setp.neu.or.f32 changes, ${factors + 2}, 1.0, changes; vote.sync.any.pred changes, changes, 0xFFFFFFFF;
        @!changes bra.uni done; {products} done: }}"""
    return code, ",".join(["=f"] * count + [str(each) for each in range(count)] + ["f"] * count)


@gluon.jit
def rescale(product: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """Multiplies each of a product's 64 rows by its factor. A warp whose factors are all 1 skips that."""
    count: gl.constexpr = product.shape[1] // 2
    code: gl.constexpr = _rescaling(count)
    return gl.inline_asm_elementwise(code[0], code[1], [product, factor], gl.float32, False, count)
