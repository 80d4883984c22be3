"""Why the engine refused a watched application's projector.

The library for projectors writes straight to standard error, so the hook has none of its messages.
The file is examined instead.
"""

import re
from pathlib import Path

from ...errors import DoctorError
from ...evidence.logs.fixes import fixes
from ...evidence.setup_fixes import with_fix
from ...findings import Finding, finding
from ...models.acceptance import projector_acceptance
from ...models.gguf_model import read_model
from ...models.projector import describe_projector
from ...models.soundness import check_file, examine, recipient_of
from .advice import Advisor
from .records import Raised

# The chat handlers of llama_chat_format.py raise this.
_REFUSAL = re.compile(r"Failed to load (?:mtmd context from|clip model): (.+)")


def projector_fault(error: Raised, advisor: Advisor) -> Finding | None:
    """None if the exception is about something else, or if the file shows no fault."""
    refusal = _REFUSAL.search(error.text)
    if refusal is None:
        return None
    path = Path(error.folder, refusal[1])
    if not path.is_file():
        return None
    try:
        file = read_model(path)
    except (DoctorError, OSError):
        return next(iter(check_file(path)), None)
    if file.architecture != "clip":
        message = f"{path.name} was given as the projector, and has no encoder for images or audio."
        return finding("model-load-failed", message, remedy=str(fixes()["model-as-projector"]))
    projector, subject = describe_projector(file), advisor.subject
    for unknown in projector_acceptance(path.name, projector.kinds, recipient_of(subject)):
        if unknown.severity == "error":
            return with_fix(unknown, subject)
    # With several models, the exception does not say which one it is about.
    models = {Path(model.path) for model in advisor.record.models if model.loaded}
    if len(models) != 1:
        return None
    (model,) = models
    network = examine(model, subject.machine.system, None).network
    return projector.mismatch(model.name, network.width) if network else None
