"""The signatures whose code, sentence or fix depends on a value in their message."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ... import recipes
from ...findings import Fix
from ...planning.cmake_options import newest_name
from .fixes import runtime_release
from .rules import Signature

_LEGACY_MAGIC = ("ggml", "ggmf", "ggjt", "ggla")
_OTHER_MAGIC = (
    ("vers", "a Git LFS pointer"),
    ("<", "a web page"),
    ("PK", "a ZIP archive, such as a PyTorch checkpoint"),
    ("{", "JSON"),
)
_ENGINE_LIBRARY = r"(?:lib)?(?:llama|ggml|mtmd|llava)"
# Linked by llama.cpp's own builds, and packaged by every distribution: OpenMP, downloads and BLAS.
_SYSTEM_LIBRARY = r"lib(?:gomp|omp|curl|ssl|crypto|openblas|blas|stdc\+\+|gcc_s|OpenCL|clblast|nccl)\b"
_SIZE = r"(?i)\d+(?:\.\d+)? (?:[KMG]i)?B"
_CROWDING_SHARE = 0.75


@dataclass(frozen=True)
class Decision:
    code: str
    message: str
    fix: str = ""  # an entry of fixes.toml other than the code's own
    values: dict[str, str] = field(default_factory=dict)  # for the fix to quote
    remedy: Fix | None = None  # in place of any entry of fixes.toml


def _library(signature: Signature, fields: dict[str, str]) -> Decision | None:
    name = re.split(r"[\\/]", fields["library"])[-1]
    if "musl" in name:
        message = f"The binary needs {name}: it was built for musl, and this system has none."
        return Decision("libc-mismatch", message)
    message, values = signature.says.format(library=name), {"library": name}
    if code := recipes.libraries().code_if_missing(name):
        if release := runtime_release(name):
            values["runtime"] = release
        return Decision(code, message, values=values)
    if re.match(_ENGINE_LIBRARY, name):
        return Decision(signature.code, message, values=values)
    if re.match(_SYSTEM_LIBRARY, name):
        return Decision(signature.code, f"{message} It comes from the system.", "system-library", values)
    return Decision(signature.code, f"{message} It is not one of the engine's.", "foreign-library", values)


def _architecture(signature: Signature, fields: dict[str, str]) -> Decision | None:
    number = fields["architecture"]
    known = recipes.cuda().architectures.get(number)
    oldest_current = min(int(name) for name, span in recipes.cuda().architectures.items() if not span.last)
    if int(number) < oldest_current:
        message = f"This nvcc no longer builds for architecture {number}."
        if known and known.last:
            message += f" CUDA {known.last} is the last that does."
        return Decision("gpu-too-old-for-toolkit", message)
    message = signature.says.format(architecture=number)
    if known:
        message += f" It needs CUDA {known.first} or later."
    return Decision(signature.code, message)


def _magic(signature: Signature, fields: dict[str, str]) -> Decision | None:
    magic = fields.get("magic", "")
    if digits := fields.get("hex"):
        magic = int(digits, 16).to_bytes(4, "little").decode("latin-1").strip("\0")
    if magic[:4][::-1] in _LEGACY_MAGIC or magic[:4] in _LEGACY_MAGIC:
        return Decision("model-legacy-ggml", "The model is in a GGML format from before GGUF.")
    if magic == "GGUF":
        return Decision(
            "model-newer-than-runtime", "The model is a GGUF file, and this engine is from before GGUF."
        )
    if not magic:
        return Decision("model-incomplete", "The model file begins with zeros: its header was never written.")
    for start, kind in _OTHER_MAGIC:
        if magic.startswith(start):
            return Decision(signature.code, f"{signature.says} It looks like {kind}.")
    return Decision(signature.code, signature.says)


def _option(signature: Signature, fields: dict[str, str]) -> Decision | None:
    """CMake lists every variable that it did not use. Only a backend's switch costs the GPU."""
    switches = {recipe.option for recipe in recipes.backends().values()}
    for name in re.findall(r"\w+", fields["options"]):
        if newest_name(name) in switches:
            return Decision(signature.code, signature.says.format(options=name))
    return None


def _threads(signature: Signature, fields: dict[str, str]) -> Decision | None:
    if int(fields["threads"]) > int(fields["cpus"]) > 0:
        return Decision(signature.code, signature.says.format_map(fields))
    return None


def _toolkit(signature: Signature, fields: dict[str, str]) -> Decision | None:
    limits = recipes.cuda().limits(fields["version"])
    if not (limits and limits.miscompiles):
        return None
    return Decision(signature.code, signature.says.format(why=limits.miscompiles, **fields))


def _reserve(signature: Signature, fields: dict[str, str]) -> Decision | None:
    """Each GPU gives up the reserve, so it is the cause only if it takes most of the freest one."""
    if sum(_bytes(fields["reserve"])) < _CROWDING_SHARE * max(_bytes(fields["available"]), default=math.inf):
        return None
    most_free = max(re.findall(_SIZE, fields["available"]), key=_bytes)
    return Decision(signature.code, signature.says.format(reserve=fields["reserve"], available=most_free))


def _wheel_name(signature: Signature, fields: dict[str, str]) -> Decision | None:
    """Gives the right name if the wrong one has a browser's "(1)", no ABI tag, or a label after a dash."""
    wrong = fields["wheel"].removesuffix(".whl")
    name = re.sub(r" ?\(\d+\)$", "", wrong)
    name = re.sub(r"^(\w+-\d[\d.]*)-(?!cp\d|py\d)([a-z][a-z\d.]*)-", r"\1+\2-", name)
    parts = name.split("-")
    if len(parts) == 4 and re.fullmatch(r"(?:cp|py)\d+", parts[2]):
        abi = parts[2] if parts[2].startswith("cp") else "none"
        name = "-".join([*parts[:3], abi, parts[3]])
    values = {}
    if name != wrong and re.fullmatch(r"\w+-\d[\w.+]*-(?:cp|py)[\w.]+-\w+-[\w.]+", name):
        values["right_name"] = f"{name}.whl"
    return Decision(signature.code, signature.says, values=values)


def _bytes(sizes: str) -> list[float]:
    """Every size in a text such as "7.5 GiB 512.0 MiB"."""
    pairs = (size.upper().split() for size in re.findall(_SIZE, sizes))
    return [float(number) * 1024 ** "BKMG".index(unit[0]) for number, unit in pairs]


DECIDERS: dict[str, Callable[[Signature, dict[str, str]], Decision | None]] = {
    "library": _library,
    "architecture": _architecture,
    "magic": _magic,
    "option": _option,
    "threads": _threads,
    "toolkit": _toolkit,
    "reserve": _reserve,
    "wheel-name": _wheel_name,
}
