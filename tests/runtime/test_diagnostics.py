"""The log, the dump of what a call generated, and a plan's lines in a traceback."""

import ast
import logging
import re
import traceback

import pytest
import torch
from stored import winner_for

import tuned_kernels as kernels
from tuned_kernels.runtime.backends import dump
from tuned_kernels.runtime.backends.cuda import nvrtc_library
from tuning_db import store

X = torch.ones(4096)
OVERLAPPING = "x = torch.ones(9); kernels.relu(x[1:], out=x[:-1])"


def lines_of(caplog, topic):
    return [r.getMessage() for r in caplog.records if r.name == f"tuned_kernels.{topic}"]


def test_the_log_is_silent_unless_asked_and_tells_a_compile_from_a_cache_hit(python, tmp_path):
    script = (
        "import logging, torch, tuned_kernels as kernels; logging.basicConfig(level='INFO')\n"
        "for _ in range(3): kernels.relu(torch.ones(8))"
    )

    def topics(**environment):
        errors = python("-c", script, KERNELS_CACHE=tmp_path / "cache", **environment).stderr
        return re.findall(r"tuned_kernels\.(\w+):", errors)

    assert topics(KERNELS_LOG="1") == ["dispatch", "compile"]
    assert topics(KERNELS_LOG="1") == ["dispatch", "cache"]
    assert topics(KERNELS_LOG="0") == []


def test_dispatch_says_what_it_chose_and_why_it_passed_a_row_over(caplog, database):
    stale = winner_for(kernels.relu, X, source_hash="an older kernel")
    store.save(database, [stale])
    with caplog.at_level(logging.DEBUG, "tuned_kernels"):
        choice = kernels.explain(kernels.relu, X)
    (line,) = lines_of(caplog, "dispatch")
    assert line.startswith(
        'relu(float32,float32) {"inputs":"aligned","pack":4} {"elements":4096} on'
    )
    assert re.search(rf"{re.escape(str(choice))}. Rows passed over: \d tuned on other source", line)


def test_enable_says_once_whether_it_takes_a_kind_of_call(caplog):
    with caplog.at_level(logging.DEBUG, "tuned_kernels"), kernels.enable(device="cpu"):
        for _ in range(3):
            X.relu()
            torch.ones(2, dtype=torch.complex64).sin()
    taken, declined = lines_of(caplog, "enable")
    assert taken == "aten::relu on torch.Size([4096]): our kernel"
    assert "PyTorch's kernel, as it is not supported: sin: not implemented" in declined


def dumped(tmp_path, monkeypatch, device):
    monkeypatch.setenv("KERNELS_DUMP", str(tmp_path / "dump"))
    assert kernels.softmax(torch.zeros(4, 64, device=device), 1)[0, 0] == 1 / 64
    (folder,) = (tmp_path / "dump").iterdir()
    assert folder.name.startswith("softmax-")
    return {path.suffix: path.read_text() for path in folder.iterdir()}


def test_a_dump_has_the_source_ptx_sass_registers_and_spills(tmp_path, monkeypatch, device):
    texts = dumped(tmp_path, monkeypatch, device)
    assert ast.parse(texts[".py"]).body[0].name == "plan"
    assert "__global__" in texts[".cu"]
    assert ".entry" in texts[".ptx"]
    assert "MUFU.EX2" in texts[".sass"]
    assert re.search(r"Used [1-9]\d* registers", texts[".txt"])
    assert "0 bytes spill stores" in texts[".txt"]


def test_a_dump_says_what_to_install_for_the_parts_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(dump, "_DISASSEMBLERS", ())
    monkeypatch.setattr(
        dump.shutil,
        "which",
        lambda name, which=dump.shutil.which: None if name == "nvdisasm" else which(name),
    )
    texts = dumped(tmp_path, monkeypatch, "cpu")
    assert texts.keys() == {".py", ".cu", ".ptx", ".txt"}
    assert "pip install --upgrade nvidia-cuda-nvdisasm" in texts[".txt"]


def test_a_dump_needs_no_nvrtc_on_the_emulator(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELS_NVRTC", "missing.so")
    monkeypatch.setattr(nvrtc_library, "library", nvrtc_library.library.__wrapped__)
    assert "There is no PTX or SASS. KERNELS_NVRTC" in dumped(tmp_path, monkeypatch, "cpu")[".txt"]


def test_a_dump_to_a_file_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "dump").write_text("mine")
    with pytest.raises(kernels.SetupError, match=r"KERNELS_DUMP=.*dump cannot be written"):
        dumped(tmp_path, monkeypatch, "cpu")
    assert (tmp_path / "dump").read_text() == "mine"


def test_a_traceback_shows_the_line_of_the_plan(python):
    line = r"in plan\n +if before_\d+ < slot0 - slot1 < after_\d+: check_"
    with pytest.raises(RuntimeError, match="overlaps") as caught:
        exec(OVERLAPPING)
    assert re.search(line, "".join(traceback.format_exception(caught.value)))
    uncaught = python("-c", f"import torch, tuned_kernels as kernels; {OVERLAPPING}", status=1)
    assert re.search(line, uncaught.stderr)
