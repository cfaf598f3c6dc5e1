"""vLLM's runner for GPUs, on a CPU: `python -m serving.gpu_runner JOB.json`, which writes its results to that file.

The runner, the split of the compiled model, the padding of batches and the copies of pages are vLLM's own, with its
Triton kernels in the interpreter. Only CUDA graphs have a stand-in. This changes vLLM, so it has a process to itself.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import torch
from serving.harness import engine, served_replies
from vllm.compilation.counter import compilation_counter
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager
from vllm.v1.worker.workspace import init_workspace_manager

padded_steps = Counter()


class FrozenCall:
    """In place of a full graph. It too sees only the tensors and the Python values of the call that it captured."""

    def __init__(self, forward):
        self._forward = forward

    def replay(self):
        self._forward(CUDAGraphMode.NONE)


class Freezing(CudaGraphManager):
    @torch.inference_mode()
    def capture(self, create_forward_fn, *_):
        for shape in self._capture_descs[CUDAGraphMode.PIECEWISE]:
            create_forward_fn(shape)(CUDAGraphMode.PIECEWISE)
        for shape in self._capture_descs[CUDAGraphMode.FULL]:
            self.graphs[shape] = FrozenCall(create_forward_fn(shape))
            self.graphs[shape].replay()
        self._graphs_captured = True


class Graphs(ModelCudaGraphManager, Freezing):
    """vLLM's manager, with `Freezing` between it and the base class that would call CUDA."""

    def dispatch(self, num_reqs, num_tokens, *arguments, **options):
        shape = super().dispatch(num_reqs, num_tokens, *arguments, **options)
        padded_steps[shape.cg_mode.name] += shape.num_tokens > num_tokens
        return shape


def uncaptured(runnable, *_, **__):
    """In place of the graph around one piece of the model."""
    return runnable


def configure_as_for_a_gpu():
    platform = type(current_platform)
    for_a_cpu = platform.check_and_update_config

    def check_and_update_config(config):
        compilation = config.compilation_config
        sizes = compilation.cudagraph_capture_sizes
        for_a_cpu(config)
        compilation.mode = CompilationMode.VLLM_COMPILE
        compilation.backend = "eager"
        compilation.cudagraph_capture_sizes = sizes
        # vLLM imports this pass only on a GPU, and no model of ours has its pattern.
        compilation.pass_config.fuse_rope_kvcache_cat_mla = False

    platform.check_and_update_config = staticmethod(check_and_update_config)
    platform.support_static_graph_mode = staticmethod(lambda: True)
    platform.get_global_graph_pool = staticmethod(lambda: None)
    platform.get_static_graph_wrapper_cls = staticmethod(lambda: f"{__name__}.uncaptured")
    model_runner.ModelCudaGraphManager = Graphs


def run(folder, settings, prompts, steps):
    configure_as_for_a_gpu()
    arguments = {
        "enforce_eager": False,
        "compilation_config": {"cudagraph_capture_sizes": [4, 8, 32, 48]},
        # That warm-up compiles Triton kernels, which the interpreter cannot.
        "kernel_config": {"enable_jit_warmup": False},
        "max_model_len": 128,
        "max_num_batched_tokens": 48,
        "max_num_seqs": 8,
    }
    with engine(folder, settings, **arguments) as llm:
        (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
        # A GPU's worker does these two itself.
        init_workspace_manager(runner.device)
        runner.capture_model()
        first, _ = served_replies(llm, prompts, steps)
        again, cached = served_replies(llm, prompts, steps)
    return {
        "gpu_runner": isinstance(runner, model_runner.GPUModelRunner),
        "pieces": compilation_counter.num_piecewise_capturable_graphs_seen,
        "padded_steps": padded_steps,
        "first": first,
        "again": again,
        "cached": cached,
    }


if __name__ == "__main__":
    job = Path(sys.argv[1])
    job.write_text(json.dumps(run(**json.loads(job.read_text()))))
