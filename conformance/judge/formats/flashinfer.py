"""A FlashInfer Trace definition at each of its workloads, and a solution of it."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import cpp_extension

from conformance.judge.formats import trace_files
from conformance.judge.formats.trace_files import Json, Workload
from conformance.judge.problem import Lacking, Model, Sizes, users_module

_SIZE_WITHOUT_A_WORKLOAD = 8
_LARGEST_INTEGER = 1024


def problems(path: Path, workload_files: Sequence[Path]) -> list[TraceProblem]:
    definition = trace_files.definition(path)
    if workloads := trace_files.workloads(workload_files, definition):
        return [TraceProblem(path, definition, each) for each in workloads]
    variable = [name for name, axis in definition["axes"].items() if axis["type"] == "var"]
    axes = dict.fromkeys(variable, _SIZE_WITHOUT_A_WORKLOAD)
    problem = TraceProblem(path, definition, Workload("", axes, {}, path.parent))
    problem.notes.append(f"No workload was found, so the inputs are random, with the axes {axes}.")
    return [problem]


class TraceProblem:
    """Only a variable axis can change, and only if no stored input has it."""

    def __init__(self, path: Path, definition: Json, workload: Workload) -> None:
        self._path, self.definition, self._workload = path, definition, workload
        self.label, self.notes = workload.label, list[str]()
        constants = {n: x["value"] for n, x in definition["axes"].items() if x["type"] != "var"}
        self._axes = constants | workload.axes
        stored = (n for n, given in workload.inputs.items() if given["type"] == "safetensors")
        tensors = (definition["inputs"].get(name, {}) for name in stored)
        fixed = {axis for each in tensors for axis in each.get("shape") or ()}
        self.sizes = {name: size for name, size in workload.axes.items() if name not in fixed}

    def inputs(self, sizes: Sizes) -> list[Any]:
        axes = {**self._axes, **sizes}
        made = {name: self._input(name, axes) for name in self.definition["inputs"]}
        for constraint in (self.definition.get("constraints") or ()) if sizes != self.sizes else ():
            with suppress(NameError, SyntaxError, RuntimeError):  # Some are prose.
                if not eval(constraint, {**axes, **made}):
                    raise ValueError(f"the constraint {constraint} does not hold")
        return list(made.values())

    def settings(self, sizes: Sizes) -> list[Any]:
        return []

    def reference(self, settings: list[Any], sizes: Sizes) -> Model:
        namespace = vars(users_module("problem", str(self._path)))
        source = self.definition["reference"]
        exec(compile(source, f"{self._path}, reference", "exec", dont_inherit=True), namespace)
        run = namespace["run"]
        return lambda *args: self.in_order(run(*args))

    def in_order(self, result: object) -> list[Any]:
        """Outputs may be returned by name, in order, or alone."""
        if isinstance(result, Mapping):
            return [result[name] for name in self.definition["outputs"]]
        return list(result) if isinstance(result, tuple | list) else [result]

    def outputs_for(self, args: Sequence[Any]) -> list[Tensor]:
        """For a solution that is passed its destinations."""
        axes, tensors = dict(self._axes), [each for each in args if isinstance(each, Tensor)]
        for described, each in zip(self.definition["inputs"].values(), args, strict=True):
            axes |= zip(described.get("shape") or (), getattr(each, "shape", ()), strict=False)
        device = tensors[0].device if tensors else None
        return [
            torch.empty([axes[n] for n in x.get("shape") or ()], dtype=_dtype(x), device=device)
            for x in self.definition["outputs"].values()
        ]

    def _input(self, name: str, axes: Sizes) -> Any:
        described = self.definition["inputs"][name]
        given = self._workload.inputs.get(name, {"type": "random"})
        if given["type"] == "scalar":
            return given["value"]
        shape = [axes[each] for each in described.get("shape") or ()]
        if given["type"] == "random":
            drawn = _random(shape, _dtype(described))
            if described.get("shape") is None:
                return _random([], _dtype(described), "cpu").item()
            is_probabilities = (self.definition.get("op_type"), name) == ("sampling", "probs")
            return drawn.softmax(-1) if is_probabilities else drawn
        stored = self._stored[name]
        if (list(stored.shape), stored.dtype) != (shape, _dtype(described)):
            raise ValueError(
                f"{given['path']} holds {name} as {stored.dtype} {list(stored.shape)}, and the "
                f"workload asks for {described['dtype']} {shape}"
            )
        return stored.to(torch.get_default_device(), copy=True)

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        found = {}
        for name, given in self._workload.inputs.items():
            if given["type"] == "safetensors":
                safetensors = importlib.import_module("safetensors")
                path = self._workload.root / given["path"]
                try:
                    with torch.device("cpu"), safetensors.safe_open(path, "pt") as file:
                        found[name] = file.get_tensor(given["tensor_key"])
                except (OSError, safetensors.SafetensorError) as error:
                    hint = "If Git LFS holds it, run `git lfs pull`."
                    raise Lacking(f"the input {name} in {path}: {error}. {hint}") from None
        return found


class TraceSolution:
    """Its sources are written to `folder`."""

    def __init__(self, path: Path, problem: TraceProblem, folder: Path) -> None:
        self._record, self._problem, self._folder = trace_files.solution(path), problem, folder
        self._spec = self._record["spec"]
        self._sources = {each["path"]: each["content"] for each in self._record["sources"]}

    def load(self) -> None:
        for name, content in self._sources.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_text(content, encoding="utf-8")
        file, _, function = self._spec["entry_point"].partition("::")
        module = self._imported(file) if file.endswith(".py") else self._built()
        self._entry = getattr(module, function)
        self._takes_destinations = self._shows_destinations()

    def exposed(self) -> list[type]:
        return []

    def model(self, settings: list[Any]) -> Model:
        def passing_destinations(*args: Any) -> list[Tensor]:
            outputs = self._problem.outputs_for(args)
            self._entry(*args, *outputs)
            return outputs

        def run(*args: Any) -> list[Any]:
            if self._takes_destinations is None:
                with suppress(TypeError):
                    if (result := self._entry(*args)) is not None:
                        self._takes_destinations = False
                        return self._problem.in_order(result)
                self._takes_destinations = True
            if self._takes_destinations:
                return passing_destinations(*args)
            return self._problem.in_order(self._entry(*args))

        return run

    def _shows_destinations(self) -> bool | None:
        """None if only a call can tell. A solution may be older than the field that states it."""
        if (stated := self._spec.get("destination_passing_style")) is not None:
            return bool(stated)
        inputs, outputs = (self._problem.definition[each] for each in ("inputs", "outputs"))
        if not _takes(self._entry, len(inputs) + len(outputs)):
            return False
        return None if _takes(self._entry, len(inputs)) else True

    def _imported(self, file: str) -> object:
        package = users_module("solution", str(self._folder))
        package.__path__ = [str(self._folder)]
        sys.path.append(str(self._folder))
        parts = Path(file).with_suffix("").parts
        return importlib.import_module(".".join((package.__name__, *parts)))

    def _built(self) -> object:
        is_pybind = any("PYBIND11_MODULE" in each for each in self._sources.values())
        if (
            binding := self._spec.get("binding") or ("torch" if is_pybind else "tvm-ffi")
        ) != "torch":
            raise Lacking(f"the {binding} binding, which the judge does not build")

        def ending(*suffixes: str) -> list[str]:
            return [text for name, text in self._sources.items() if name.endswith(suffixes)]

        folders = {str((self._folder / name).parent) for name in (*self._sources, "top")}
        return cpp_extension.load_inline(
            "solution",
            ending(".cpp", ".cc", ".cxx", ".c"),
            ending(".cu"),
            extra_include_paths=sorted(folders),
        )


def _takes(function: Model, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A C++ function shows no signature.
        pass
    return True


def _dtype(described: Json) -> torch.dtype:
    dtype = getattr(torch, described["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise Lacking(f"the dtype {described['dtype']}")
    return dtype


def _random(shape: list[int], dtype: torch.dtype, device: str | None = None) -> Tensor:
    """From the distributions that FlashInfer-Bench uses."""
    if dtype.is_floating_point:
        drawn = torch.randn(shape, device=device)
        return (drawn.clamp(-2, 2) if dtype.itemsize == 1 else drawn).to(dtype)
    if dtype is torch.bool:
        return torch.randint(2, shape, device=device).bool()
    most = min(_LARGEST_INTEGER, torch.iinfo(dtype).max + 1)
    return torch.randint(-most * dtype.is_signed, most, shape, dtype=dtype, device=device)
