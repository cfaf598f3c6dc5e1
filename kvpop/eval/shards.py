"""Jobs spread over devices, with one process and one copy of the model on each."""

import multiprocessing
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import transformers

from kvpop.errors import KvpopError
from kvpop.eval.jobs import Job, Outcome
from kvpop.eval.worker import Worker
from kvpop.hf.models import load_model, load_tokenizer


def run_sharded(
    model: str, dtype: torch.dtype, devices: Sequence[str], jobs: Sequence[Job]
) -> Iterator[tuple[str, Outcome]]:
    """Yield the results of `jobs` as they finish. A worker gets the next job whenever it is free."""
    context = multiprocessing.get_context("spawn")
    threads = max(1, torch.get_num_threads() // len(devices))
    workers: dict[Any, Any] = {}
    pending = iter(jobs)
    try:
        for device in devices[: len(jobs)]:
            ours, theirs = context.Pipe()
            workers[ours] = context.Process(target=_serve, args=(theirs, model, dtype, device, threads))
            workers[ours].start()
            theirs.close()
        busy = list(workers)
        while busy:
            connection: Any = wait(busy)[0]
            try:
                message = connection.recv()
            except (EOFError, ConnectionError) as error:
                raise KvpopError(
                    "A worker process died; its own message, if any, is above. Finished rows are kept: "
                    "run the command again, with a lower --batch_size if memory ran out."
                ) from error
            if isinstance(message, KvpopError):
                raise message
            if message is not None:
                yield message
                continue
            # None tells the worker to stop.
            job = next(pending, None)
            connection.send(job)
            if job is None:
                busy.remove(connection)
    finally:
        for process in workers.values():
            process.terminate()
            process.join()


def _serve(parent: Connection, model: str, dtype: torch.dtype, device: str, threads: int) -> None:
    """Run jobs in a worker process, which asks for each by sending None. It ends if the parent dies."""
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    worker = Worker(load_model(model, dtype, device), load_tokenizer(model))
    parent.send(None)
    for job in iter(parent.recv, None):
        try:
            for result in worker.run([job]):
                parent.send(result)
        except KvpopError as error:
            parent.send(error)
        parent.send(None)
