"""Runs the manual's Python, page by page, with the names that it takes for granted."""

import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import conformance
import tuned_kernels as kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def given():
    def random(*shape):
        return torch.randn(shape, device=DEVICE)

    def step():
        return random(8, 8).softmax(-1), kernels.relu(random(8))

    x = random(8, 8)
    names = {"torch": torch, "F": F, "kernels": kernels, "conformance": conformance}
    names |= {"x": x, "step": step, "train_one_step": step, "model": torch.nn.Softmax(-1)}
    names |= {"mask": x > 0, "my_softmax": lambda input, dim: torch.softmax(input, dim)}
    names |= {"my_norm": lambda x, w: F.layer_norm(x.double(), w.shape, w.double()).to(x.dtype)}
    return names


def run(page):
    names = {"__name__": "__main__", **given()}
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.S)
    for number, code in enumerate(blocks):
        if DEVICE == "cpu":
            code = code.replace('"cuda"', '"cpu"').replace("4096", "64")
            code = code.replace("enable()", 'enable(device="cpu")')
            code = code.replace("enable(workload", 'enable(device="cpu", workload')
        file = Path(f"{page.stem}_{number}.py".replace("-", "_"))
        file.write_text(code, encoding="utf-8")  # A tunable's source is read from its file.
        exec(compile(code, str(file.absolute()), "exec"), names)
    kernels.disable()
    return len(blocks)


if __name__ == "__main__":
    print(sum(run(Path(page)) for page in sys.argv[1:]))
