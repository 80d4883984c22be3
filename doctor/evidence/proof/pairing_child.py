"""Compares a binding with its libraries: `pairing_child.py PACKAGE COMMIT REPORT`. Python 3.8 or later.

The binding's own `__init__` is not run, so that neither its dependencies nor a GPU are needed.
"""

from __future__ import annotations

import ast
import ctypes
import importlib
import json
import os
import platform
import sys
import types
from typing import Any

STRUCTS = {
    "llama_model_params": "llama_model_default_params",
    "llama_context_params": "llama_context_default_params",
    "llama_model_quantize_params": "llama_model_quantize_default_params",
}
BUFFER_BYTES = 4096
REGISTER_BYTES = 16  # a struct up to this size may be returned in registers


def bare_module(package: str, name: str) -> Any:
    """A module of the binding, without the package's `__init__`."""
    if "llama_cpp" not in sys.modules:
        sys.modules["llama_cpp"] = types.ModuleType("llama_cpp")
        sys.modules["llama_cpp"].__path__ = [package]
        sys.modules["typing_extensions"] = types.ModuleType("typing_extensions")
        sys.modules["typing_extensions"].__getattr__ = lambda name: Any  # type: ignore[method-assign]
    return importlib.import_module(f"llama_cpp.{name}")


def bound_symbols(path: str) -> list[str]:
    """The symbols that the module always binds, each with the decorator @ctypes_function("name", ...)."""
    with open(path, "rb") as stream:
        functions = [node for node in ast.parse(stream.read()).body if isinstance(node, ast.FunctionDef)]
    calls = [node for function in functions for node in function.decorator_list if isinstance(node, ast.Call)]
    names = [call.args[0] for call in calls if call.args and "ctypes_function" in ast.dump(call.func)]
    return [name.value for name in names if isinstance(name, ast.Constant) and isinstance(name.value, str)]


def library_file(folder: str, stem: str) -> str | None:
    names = (f"lib{stem}.so", f"lib{stem}.dylib", f"{stem}.dll", f"lib{stem}.dll")
    return next(filter(os.path.isfile, (os.path.join(folder, name) for name in names)), None)


def commit_of(llama: Any, folder: str) -> str | None:
    """The llama.cpp commit that the libraries say they were built from."""
    library = llama
    # On Windows a lookup does not reach a DLL's dependencies.
    if sys.platform == "win32" and (base := library_file(folder, "ggml-base")):
        library = ctypes.CDLL(base, winmode=0)
    function = getattr(library, "ggml_commit", None)
    if function is None:
        return None
    function.restype = ctypes.c_char_p
    return str(function().decode(errors="replace"))


def written_bytes(llama: Any, function: str) -> dict[int, int]:
    """The bytes that the function writes into its result, by offset.

    It is called on two buffers that are filled differently, so the bytes that agree are those it wrote.
    """
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)((function, llama))
    results = []
    for filling in (b"\xaa", b"\x55"):
        buffer = ctypes.create_string_buffer(filling * BUFFER_BYTES, BUFFER_BYTES)
        # On x86-64, the caller passes the place for a large result as a hidden first argument.
        call(buffer)
        results.append(buffer.raw)
    return {offset: value for offset, value in enumerate(results[0]) if results[1][offset] == value}


def plain_fields(struct: Any, start: int = 0) -> list[tuple[str, Any, range]]:
    """Each field with its type and bytes. A nested struct gives its own, since its padding is not written."""
    fields = []
    for name, kind in struct._fields_:
        field = getattr(struct, name)
        offset = start + field.offset
        if issubclass(kind, ctypes.Structure):
            fields += plain_fields(kind, offset)
        else:
            fields.append((name, kind, range(offset, offset + field.size)))
    return fields


def layout_difference(struct: Any, written: dict[int, int]) -> str | None:
    alignment, expected = ctypes.alignment(struct), ctypes.sizeof(struct)
    size = (max(written, default=-1) + alignment) // alignment * alignment
    if size != expected:
        return f"{struct.__name__} is {size} bytes in the library and {expected} in the binding"
    unclaimed = dict(written)
    for name, kind, offsets in plain_fields(struct):
        values = [unclaimed.pop(offset, None) for offset in offsets]
        if None in values or (kind is ctypes.c_bool and values not in ([0], [1])):
            return f"{struct.__name__}.{name} is not where the binding has it"
    for offset, value in unclaimed.items():
        if value:
            return f"{struct.__name__} has a field at byte {offset} that the binding lacks"
    return None


def compare(package: str, commit: str, report: dict[str, Any]) -> None:
    folder = os.environ.get("LLAMA_CPP_LIB_PATH") or os.path.join(package, "lib")
    if sys.platform == "win32":
        ctypes.CDLL("kernel32").SetDllDirectoryW(folder)  # in place of the working folder
        os.environ["PATH"] = folder + os.pathsep + os.environ["PATH"]
    llama = ctypes.CDLL(library_file(folder, "llama") or os.path.join(folder, "llama"), winmode=0)
    # The binding looks for this one in its own folder, whatever LLAMA_CPP_LIB_PATH says.
    own_folder = os.environ.get("MTMD_CPP_LIB") or os.path.join(package, "lib")
    binds_mtmd = os.path.exists(os.path.join(package, "mtmd_cpp.py"))
    mtmd = library_file(own_folder, "mtmd") if binds_mtmd else None
    report["lacks_mtmd"] = binds_mtmd and not mtmd
    report["commit"] = found = commit_of(llama, folder)
    if found and len(found) >= 7 and commit.startswith(found):
        report["checked"] = "commit"
        return
    symbols = bound_symbols(os.path.join(package, "llama_cpp.py"))
    report["missing"] = [name for name in symbols if not hasattr(llama, name)]
    report["checked"] = "symbols"
    if report["missing"] or platform.machine().lower() not in ("x86_64", "amd64"):
        return
    binding = bare_module(package, "llama_cpp")
    structs = {
        getattr(binding, name): function for name, function in STRUCTS.items() if hasattr(binding, name)
    }
    differences = [layout_difference(struct, written_bytes(llama, name)) for struct, name in structs.items()]
    report["layouts"] = list(filter(None, differences))
    if structs:
        report["checked"] = "layouts"
    else:
        report["error"] = "The binding declares none of the structs that are compared."
    if mtmd and not report["layouts"]:
        report["mtmd"] = mtmd_differences(package, mtmd)


def mtmd_differences(package: str, path: str) -> list[str]:
    """libmtmd, for images and audio, changes more often than libllama does."""
    try:
        mtmd = ctypes.CDLL(path, winmode=0)
    except OSError:
        return []  # it may need a runtime that is not in place yet, which says nothing of its layouts
    symbols = bound_symbols(os.path.join(package, "mtmd_cpp.py"))
    if missing := [name for name in symbols if not hasattr(mtmd, name)]:
        return [f"{len(missing)} missing, such as {missing[0]}"]
    binding = bare_module(package, "mtmd_cpp")
    differences = []
    for name in symbols:
        if not name.endswith("_default"):
            continue
        struct = getattr(binding, name[: -len("_default")], None)
        if struct and not getattr(binding, name).argtypes and ctypes.sizeof(struct) > REGISTER_BYTES:
            differences.append(layout_difference(struct, written_bytes(mtmd, name)))
    return list(filter(None, differences))


def main() -> None:
    package, commit, path = sys.argv[1:]
    report: dict[str, Any] = {}
    try:
        compare(package, commit, report)
    except Exception as error:  # whatever someone else's code raises is a result
        report["error"] = f"{type(error).__name__}: {error}"
    with open(path, "w", encoding="utf-8") as stream:
        json.dump(report, stream)


if __name__ == "__main__":
    main()
