"""Failures that reach the user through a framework, a server or a chat handler."""

from dataclasses import replace

import pytest
from llama_doctor.evidence.proof.tiny_model import write_tiny_model

from .support import models
from .support.machines import write_profile
from .test_model_acceptance import with_release
from .test_same_answer import APPLICATION, watched


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("design", "code", "words"),
    [
        (models.small_llama(), "model-load-failed", "no encoder"),
        (models.small_projector(96), "projector-mismatch", "96 wide"),
        (models.small_projector(96).with_keys(projector_type="zzz"), "model-newer-than-runtime", "zzz"),
        (None, "model-not-gguf", "HTML"),
    ],
)
def test_watch_examines_a_refused_projector(doctor, venv, cpu_wheel, design, code, words):
    venv.unpack(cpu_wheel)
    write_tiny_model(doctor.cwd / "model.gguf")
    projector = doctor.cwd / "elsewhere/b c.gguf"
    projector.parent.mkdir()
    if design:
        models.write_gguf(projector, design)
    else:
        projector.write_text("<html>" * 50)
    refusal = (
        "import os; os.chdir('elsewhere'); raise ValueError('Failed to load mtmd context from: b c.gguf')"
    )
    (fault,) = watched(doctor, "watch", venv.python, "-c", f"{APPLICATION}; {refusal}").faults
    assert fault["code"] == code
    assert words in fault["message"]


def test_watch_does_not_offer_a_flag_that_it_lacks(doctor, venv):
    fault = watched(doctor, "watch", venv.python, "-c", "import llama_cpp").faults[0]
    assert fault["code"] == "wrong-python-environment"
    assert "--python" not in fault["fix"]["text"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("template", "release", "is_refused"),
    [
        ("a" * 5000 + "{%- generation %}a{% endgeneration %}", "0.3.23", True),
        ("{% for m in messages %}{% break %}{% endfor %}", "0.3.16", True),
        ("{% generation %}a{% endgeneration %}", "0.3.24", False),
        ("{# {% generation %} #}{% if add_generation_prompt %}break{% endif %}", "0.3.16", False),
    ],
    ids=["long", "loop", "later release", "comment"],
)
def test_a_chat_template_that_the_release_cannot_compile(doctor, template, release, is_refused):
    design = replace(models.small_llama(), extra={"tokenizer.chat_template": template})
    model = models.write_gguf(doctor.cwd / "model.gguf", design)
    profile = write_profile(doctor.cwd / "machine.json", with_release(release))
    result = doctor("fit", model, "--machine", profile)
    assert ("release-has-bug" in result.codes, result.status) == (is_refused, is_refused)
