"""The real driver: SOAR leaves its caller's CUDA context current, and needs none."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from cuda.bindings import driver as cu

from soar import LLM, SamplingParams
from soar.runtime.backends import device_name
from soar.runtime.backends.cuda import find_gpu
from soar.runtime.backends.cuda_driver import check
from tests.support.frozen import thaw

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


def current():
    return int(check(cu.cuCtxGetCurrent()))


@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}, {"resident": True}], ids=str)
@pytest.mark.parametrize("has_one", [False, True])
def test_the_callers_context_stays_current(has_one, options, tmp_path):
    """A second context on the same card stands in for another GPU's."""
    frozen = thaw("1-sm90", tmp_path)
    params = SamplingParams(temperature=0, max_tokens=len(frozen.tokens), ignore_eos=True)

    def on_a_new_thread():
        parameters = [None] * (cu.CUDA_VERSION >= 13000)
        own = int(check(cu.cuCtxCreate(*parameters, 0, check(cu.cuDeviceGet(0))))) if has_one else 0
        with closing(LLM(frozen.artifact, kv_cache_tokens=1024, **options)) as llm:
            assert current() == own and device_name(llm.engine.backend) == find_gpu().name
            steps = [(result.outputs[0].token_ids, current()) for result in llm.stream(frozen.prompt, params)]
        assert steps[-1][0] == frozen.tokens and {context for _, context in steps} == {own} == {current()}
        if own:
            check(cu.cuCtxDestroy(own))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(on_a_new_thread).result()
