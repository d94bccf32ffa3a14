"""Runs a function in several processes, which talk over gloo on the loopback address."""

import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Only a hang takes this long.
PATIENCE = 600

# A server imports the libraries once, and each rank is a fork of it.
_context = multiprocessing.get_context("forkserver")
_MODELS = ("llama", "olmo2", "qwen3_moe", "granitemoe", "mixtral", "deepseek_v3")
_context.set_forkserver_preload(
    [
        "pytest",
        "terrazzo.cli",
        "terrazzo.integrations.distributed.launch",
        "terrazzo.integrations.distributed.load",
        *(f"transformers.models.{name}.modeling_{name}" for name in _MODELS),
    ]
)


def _run(function, arguments, rank, count, folder, environment):
    os.environ.update(environment or {}, RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    if environment is None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=PATIENCE), count, rank)
    try:
        result = function(rank, *arguments)
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
    else:
        torch.save(result, Path(folder, f"{rank}.result"))


def on_ranks(count, function, *arguments, environment=None):
    """What `function(rank, *arguments)` gave on each rank, or None if that died.

    With an `environment`, the function has to join the others itself.
    """
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(target=_run, args=(function, arguments, rank, count, folder, environment))
            for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(PATIENCE)
                assert not process.is_alive(), "a rank hangs"
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        errors = [file.read_text() for file in sorted(Path(folder).glob("*.error"))]
        assert not errors, "\n".join(errors)
        files = [Path(folder, f"{rank}.result") for rank in range(count)]
        return [torch.load(file) if file.exists() else None for file in files]


@contextmanager
def loopback_store():
    """The port of a store such as torchrun's, which left to itself would listen on every address."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        None,
        True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    yield store.port


def torchrun_environment(port):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


if __name__ == "__main__":
    from torch.distributed.run import main

    # torchrun shares a store that its own process already has on that port.
    with loopback_store() as port:
        main(["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
