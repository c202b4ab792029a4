"""The rules that redaction.py's allow-lists use. Each takes one value, and returns the part that is safe to share."""

from __future__ import annotations

import builtins
import contextlib
import re
from collections.abc import Callable, Container
from typing import Any

from gpuviz.analysis.attribution.roles import ROLES
from gpuviz.analysis.prediction.allocator import settings
from gpuviz.errors import GpuvizError
from gpuviz.session.modes import NEEDED_FOR
from gpuviz.session.tables.facts import Measurement
from gpuviz.session.tables.model_rows import ParameterFacts
from gpuviz.session.trace import Trace

from .personal_names import PersonalNames

FOLDERS = {"torch": "/site-packages/torch", "gpuviz": "/site-packages/gpuviz", "stdlib": "/lib/python3.0"}
LEFT_OUT = "the reason is left out of this redacted copy"

_IN_A_LIBRARY = re.compile(r".*(/(?:site|dist)-packages/.*)|.*(/lib/python3\.\d+t?/.*)")
_LIBRARY_TOP = re.compile(r"/(site|dist)-packages/")
# Anyone can read this code, so a word that was missing from it would only give the user's name away.
_PUBLIC = re.compile(
    r"/(site|dist)-packages/(torch|triton|transformers|accelerate|lightning|pytorch_lightning|IPython|ipykernel)/"
    r"|/lib/python3\.\d+t?/(?!(site|dist)-packages/)"
)
_DTYPE = r"(b?float|u?int|complex)\d+(_e\d+m\d+(fn|uz|u)*)?|bool"
_COLLECTIVE_WORDS = re.compile(
    r"all_(reduce|gather|to_all)|reduce(_scatter)?|broadcast|gather|scatter|barrier|send|recv|send_recv|coalesced"
    rf"|{_DTYPE}|aborted"
)
# These decide an optimizer's memory, as `optim_bits` does.
_SIZING_OPTIONS = ("fused", "foreach", "momentum", "centered", "amsgrad", "is_paged")
_VERSION = re.compile(r"\d+(\.\d+){0,2}((a|b|rc|\.dev)\d+)?(\+(cpu|cu\d+|rocm[\d.]+)$)?")
_VERSIONED = ("python", "torch", "cuda", "hip", "nccl", "gpuviz", "transformers")
_GPU_LIBRARIES = ("CuPy", "JAX", "TensorFlow", "Numba", "RAPIDS", "TensorRT", "ONNX Runtime", "PyCUDA")
_TORCH_ERRORS = ("OutOfMemoryError", "AcceleratorError", "DistBackendError", "DistNetworkError", "DistStoreError")


class Names:
    """What the rules remember about one run."""

    def __init__(self, traces: list[Trace]) -> None:
        self.folders: dict[str, str] = {}  # Where the current trace's libraries are installed.
        self._numbers: dict[str, dict[str, int]] = {}
        self.groups = {name for trace in traces for name in (*trace.notes.groups, *trace.notes.communicators)}
        self.personal = PersonalNames(traces)
        frames = {(str(row.file), str(row.function)) for trace in traces for row in trace.notes.frames.values()}
        self.public = {function for path, function in frames if _PUBLIC.search(path)}
        optimizers = (row for trace in traces for row in trace.notes.optimizers.values())
        self.public |= {name for row in optimizers if row.package == "torch" for name in (str(row.name), "torch")}

    def number(self, kind: str, name: str) -> str:
        """The same name always gets the same number."""
        known = self._numbers.setdefault(kind, {})
        return f"{kind}{known.setdefault(name, len(known))}"


Rule = Callable[[Names, Any], Any]


def numbers(names: Names, value: Any) -> Any:
    """Keeps numbers and lists of them. Anything else is blanked."""
    if isinstance(value, list | tuple):
        return [numbers(names, each) for each in value]
    if isinstance(value, dict):
        return {}
    return "" if isinstance(value, str) else value


def replaced_by(replacement: Any) -> Rule:
    return lambda names, value: replacement


def matching(pattern: str, otherwise: Any = None) -> Rule:
    return lambda names, value: value if isinstance(value, str) and re.fullmatch(pattern, value) else otherwise


def optional(keep: Rule) -> Rule:
    return lambda names, value: None if value is None else keep(names, value)


dtype = matching(_DTYPE)


def numbered(kind: str) -> Rule:
    return lambda names, value: names.number(kind, value) if isinstance(value, str) else numbers(names, value)


def code_name(names: Names, name: Any) -> str:
    """Keeps the name of a function, a module or a file, less any user or host in it. Other text gets a number."""
    if not re.fullmatch(r"[\w.<>*?-]*|<frozen [\w.]+>", text := str(name)):
        return names.number("name", text)
    return text if text in names.public else names.personal.removed_from(text)


def file(names: Names, path: Any) -> str:
    """Keeps a file's name, and the part of its path that lies inside a library."""
    path = str(path or "").replace("\\", "/")
    inside = (
        FOLDERS[n] + path[len(at) :] for n, at in names.folders.items() if n in FOLDERS and path.startswith(f"{at}/")
    )
    if library := ((found := _IN_A_LIBRARY.fullmatch(path)) and (found[1] or found[2])) or next(inside, None):
        top = _LIBRARY_TOP.match(library)
        folder = top[0] if top else ""  # It tells a library's frames from the user's.
        return library if _PUBLIC.match(library) else folder + names.personal.removed_from(library[len(folder) :])
    if re.fullmatch(r"cell \[\d+\]", path):
        return path
    name = code_name(names, path.rpartition("/")[2])
    return f"/torchinductor_/{name}" if "/torchinductor_" in path else name


def _stack(names: Names, frames: Any) -> list[tuple[str, int, str]]:
    return [(file(names, path), numbers(names, line), code_name(names, name)) for path, line, name, *_ in frames]


def stack_without_text(names: Names, frames: Any) -> Any:
    return [(*frame, "") for frame in _stack(names, frames)]


def timed_stack(names: Names, where: Any) -> Any:
    *times, frames = where
    return *numbers(names, times), _stack(names, frames)


def timed_stacks(names: Names, stays: Any) -> Any:
    return [timed_stack(names, stay) for stay in stays]


def paths_and_classes(names: Names, modules: Any) -> Any:
    return [(code_name(names, path), code_name(names, kind)) for path, kind in modules]


def optimizer_options(names: Names, options: Any) -> dict[str, int | None]:
    bits = {"optim_bits": options["optim_bits"]} if options.get("optim_bits") in (8, 32) else {}
    return {name: options[name] and bool(options[name]) for name in _SIZING_OPTIONS if name in options} | bits


def parameters(names: Names, found: Any) -> Any:
    rules = [dtype if field == "dtype" else numbers for field in ParameterFacts._fields]
    return [[keep(names, value) for keep, value in zip(rules, each, strict=False)] for each in found]


def dtypes_and_shapes(names: Names, tensors: Any) -> Any:
    return [(dtype(names, kind), numbers(names, shape)) for kind, shape, *_ in tensors]


def measurement(names: Names, facts: Any) -> dict[str, Any]:
    capacities = {key: numbers(names, size) for key, size in facts["capacities"].items() if re.fullmatch(r"-?\d+", key)}
    others = (key for key in Measurement.__annotations__ if key in facts)
    return {key: numbers(names, facts[key]) for key in others} | {"capacities": capacities}


def role(names: Names, text: Any) -> str:
    return text if text in ROLES else ""


def those_among(known: Container[str]) -> Rule:
    return lambda names, given: [name for name in given if name in known]


def group(names: Names, name: Any) -> str:
    return name if re.fullmatch(r"\d{1,5}", str(name)) else names.number("g", str(name))


def members(names: Names, packed: Any) -> Any:
    if isinstance(packed, dict):
        return {key: numbers(names, packed[key]) for key in ("first", "step", "count")}
    return numbers(names, packed)


def label(names: Names, text: Any) -> str:
    """A label is a group, an operation, a dtype or an error. Of an error, only whether it was a timeout is kept."""
    if text not in names.groups and _COLLECTIVE_WORDS.fullmatch(str(text)):
        return text
    if text not in names.groups and " " in str(text):
        return "timed out" if "time" in text.lower() else "an error"
    return group(names, text)


def version(names: Names, text: Any) -> str | None:
    """A local build's suffix is dropped, since it can name its builder."""
    return found[0] if (found := _VERSION.match(str(text))) else None


def versions(names: Names, known: Any) -> dict[str, str | None]:
    return {name: version(names, known[name]) for name in _VERSIONED if name in known}


def gpu_libraries(names: Names, found: Any) -> list[str]:
    return [name for name in found if name in _GPU_LIBRARIES]


def device_properties(names: Names, properties: Any) -> dict[str, Any]:
    rules = {
        "name": matching(r"(NVIDIA|Tesla|Quadro|GeForce|AMD|Radeon)( ([A-Z\d][\w-]*|with|\d+g\.\d+gb))+", ""),
        "capability": matching(r"\d+\.\d+", ""),
        "total_memory": numbers,
        "multiprocessors": numbers,
        "workspaces": numbers,
        "integrated": numbers,
    }
    return {key: keep(names, properties[key]) for key, keep in rules.items() if key in properties}


def trainer(names: Names, facts: Any) -> dict[str, Any]:
    rules = dict.fromkeys(("batch", "evaluation_batch", "accumulation", "clips", "automatic_optimization"), numbers)
    kept = rules | {"precision": matching(r"(bf)?\d\d-(true|mixed)", "")}
    known = {key: keep(names, facts[key]) for key, keep in kept.items() if key in facts}
    return {"name": matching("transformers|lightning", "")(names, facts.get("name")), **known}


def fallback_mode(names: Names, mode_and_cause: Any) -> tuple[str, str]:
    mode, *_ = mode_and_cause
    return matching("history|counters", "history")(names, mode), LEFT_OUT


def switches(names: Names, left_out: Any) -> dict[str, str]:
    """Keeps that something was off, and the names that analysis asks for."""
    return {name if name in NEEDED_FOR else "...": "" for name in left_out}


def error_type(names: Names, line: Any) -> str | None:
    """Keeps the type of an exception, if it is Python's or torch's."""
    name = str(line).partition(":")[0].rpartition(".")[2]
    known = name in _TORCH_ERRORS or isinstance(getattr(builtins, name, None), type)
    return line and (name if known else "an exception")


def timed_error(names: Names, raised: Any) -> Any:
    time, error, *_ = raised
    return numbers(names, time), error_type(names, error)


def allocator_settings(names: Names, text: Any) -> str:
    """Keeps the options that shape device memory, if their values are valid and hold no words."""
    kept = []
    for name, value in settings.parse(str(text), strict=False).options:
        with contextlib.suppress(GpuvizError):
            if (name, value) != ("backend", "cudaMallocAsync"):
                settings.parse(f"{name}:{value}")
            if re.fullmatch(r"[\d.\[\]:,>]+|True|False|native|cudaMallocAsync", value) and not name.startswith(
                "pinned_"
            ):
                kept.append(f"{name}:{value}")
    return ",".join(kept)
