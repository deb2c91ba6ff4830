"""The manual's recipe for torch.distributed, with two ranks on the loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from tools import ROOT, assert_same

import envfactory


@pytest.mark.trial
def test_every_rank_has_each_sample_once():
    Path("pooled.py").write_text(re.search(r"(?s)# pooled.py\n(.*?)```", (ROOT / "docs/distributed.md").read_text())[1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} pooled.py"
    subprocess.run([sys.executable, *torchrun.split()], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    first, second = (envfactory.Pipeline.load(f"rank_{rank}.safetensors").statistics() for rank in range(2))
    assert first["filters.mean_std"]["count"] == 2 * 4 * (1 + 3 * 8)
    assert_same(first, second)
