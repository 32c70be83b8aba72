"""Environment variables, which are read when a process starts."""

import os
import subprocess
import sys
from pathlib import Path

# Each rank multiplies its half of the columns. The sum must equal one chip's product, and each row's own.
EXACT_SUM = """
import sys, torch, torch.distributed as dist
from torch.nn.functional import linear

rank = int(sys.argv[1])
dist.init_process_group("hccl", init_method=sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
x, weight = torch.randn(2, 64, 256).half().npu()
total = linear(x.chunk(2, 1)[rank], weight.chunk(2, 1)[rank]).clone()
dist.all_reduce(total)
print(total.equal(linear(x, weight)), total.equal(torch.stack([linear(row, weight) for row in x])))
dist.destroy_process_group()
"""


def start(program: str, *arguments: str, **switches: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.Popen(command, env=os.environ | switches, stdout=subprocess.PIPE, text=True)


def printed(process: subprocess.Popen[str]) -> list[str]:
    try:
        return process.communicate(timeout=300)[0].split()[-2:]
    finally:
        process.kill()


def test_a_whole_process_can_saturate_and_have_a_smaller_card() -> None:
    program = "import torch; print((torch.ones(1).half().npu() / 0).item(), torch.npu.mem_get_info()[1] >> 20)"
    assert printed(start(program, NPU_STANDIN_SATURATE="1", NPU_STANDIN_MEMORY_MIB="64")) == ["65504.0", "64"]


def test_exact_products_are_the_same_on_two_chips_and_in_any_batch(tmp_path: Path) -> None:
    ranks = [start(EXACT_SUM, rank, (tmp_path / "store").as_uri(), NPU_STANDIN_EXACT="1") for rank in "01"]
    assert [printed(rank) for rank in ranks] == [["True", "True"]] * 2
