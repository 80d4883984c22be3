"""The multimodal projector that goes with a model: finding it, whether it belongs, and its memory."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import DoctorError, InputError, unreadable
from ..findings import Finding, finding
from .gguf_model import Model, read_model
from .memory import FLOAT_BYTES
from .network import rules
from .stores import models_in

_TYPE_KEYS = ("clip.projector_type", "clip.vision.projector_type", "clip.audio.projector_type")
_ENCODER_LAYERS = ("v.blk.", "a.blk.")


@dataclass(frozen=True, kw_only=True)
class Projector:
    path: Path
    weights_bytes: int
    output_width: int
    patches: int  # of the image that its compute buffer is sized for
    heads: int
    width: int
    feed_forward: int
    kinds: tuple[str, ...] = ()  # its projector types
    other_widths: frozenset[int] = frozenset()  # which its output may have, if `output_width` is only stated

    def mismatch(self, model_name: str, width: int) -> Finding | None:
        """The finding if it is certain not to belong to a model of this width."""
        if width == self.output_width or not self.output_width or width in self.other_widths:
            return None
        message = (
            f"{self.path.name} was made for another model: its output is {self.output_width:,} wide, "
            f"and {model_name} takes {width:,}."
        )
        return finding("projector-mismatch", message)

    def total_bytes(self, *, flash_attention: bool) -> int:
        """Its weights, and an estimate of one layer's work on a whole image."""
        scores = 0 if flash_attention else self.heads * self.patches
        per_patch = 4 * self.width + max(scores, 3 * self.feed_forward)
        return self.weights_bytes + self.patches * per_patch * FLOAT_BYTES


def describe_projector(model: Model) -> Projector:
    """Reads a projector's sizes. One that the file does not state counts as 0."""

    def count(key: str, modality: str = "vision") -> int:
        value = model.metadata.get(f"clip.{modality}.{key}")
        return value if isinstance(value, int) and value > 0 else 0

    kinds = tuple(dict.fromkeys(filter(None, map(model.text, _TYPE_KEYS))))
    kind = next(iter(kinds), "")
    if kind in rules().any_size_projectors:
        patches = rules().any_size_patches
    else:
        patches = (count("image_size") // max(1, count("patch_size"))) ** 2
    output_width, other_widths = _width_by_tensor(model, kind), set[int]()
    if not output_width:
        # Some converters state another width than the output's, which is then a side of a late tensor.
        output_width = count("projection_dim") or count("projection_dim", "audio")
        late = (weight for name, weight in model.weights.items() if not name.startswith(_ENCODER_LAYERS))
        other_widths = {side for weight in late for side in weight.shape}
    return Projector(
        kinds=kinds,
        other_widths=frozenset(other_widths),
        path=model.path,
        weights_bytes=sum(weight.size_bytes for weight in model.weights.values()),
        output_width=output_width,
        patches=patches,
        heads=count("attention.head_count"),
        width=count("embedding_length"),
        feed_forward=count("feed_forward_length"),
    )


def _width_by_tensor(model: Model, kind: str) -> int:
    """The output width as the engine finds it, or 0 for a type whose last tensor we do not know."""
    from .needs import header_facts

    name, dimension = header_facts().projector_outputs.get(kind or "mlp", ("", 0))
    weight = model.weights.get(name)
    return weight.shape[dimension] if weight and dimension < len(weight.shape) else 0


def read_projector(path: Path) -> Projector:
    """Raises DoctorError if the file is unsound or is no projector."""
    try:
        model = read_model(path)
    except OSError as error:
        raise unreadable(f"Cannot read the projector {path}: {error.strerror}.") from None
    if model.architecture != "clip":
        remedy = "Name the model's mmproj file."
        raise InputError(finding("usage", f"{path.name} is not a multimodal projector.", remedy=remedy))
    return describe_projector(model)


def projector_beside(model: Path, width: int) -> Projector | None:
    """The largest one in the model's folder whose output is as wide as the model.

    Beside a folder's one model it is the likeliest in any case, so the caller can say that it is wrong.
    """
    projectors = []
    for path in sorted(model.parent.glob("*[mM][mM][pP][rR][oO][jJ]*.gguf")):
        with suppress(DoctorError):  # someone else's broken download is not this model's fault
            projectors.append(read_projector(path))
    matching = [projector for projector in projectors if projector.output_width == width]
    # Older projectors state another width, or none. They can only belong to a folder's one model.
    if projectors and not matching and models_in(model.parent) == [model]:
        possible = [projector for projector in projectors if not projector.mismatch(model.name, width)]
        matching = possible or projectors
    return max(matching, key=lambda projector: projector.weights_bytes, default=None)
