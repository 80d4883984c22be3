"""Which release knows each name of a model, and the script that writes the table."""

import pytest
from llama_doctor import recipes
from llama_doctor.engine_facts import Fork
from llama_doctor.planning.model_releases import (
    SPLIT_EXPERTS,
    Name,
    newest_listed,
    release_advice,
    releases_knowing,
)
from llama_doctor.planning.release import newest_known

from scripts.release_names import history_text

GEMMA4 = [Name("architecture", "gemma4"), Name("pre-tokenizer", "gemma4")]
QWEN3VL = [Name("handler", "Qwen3VLChatHandler")]
SETUP = "llama-doctor setup"


def test_the_table_covers_the_newest_known_release():
    assert newest_listed() == newest_known(), "run python -m scripts.release_names"


def test_the_latest_of_a_models_names_counts():
    assert releases_knowing(GEMMA4[:1])[0] == "0.3.20"
    assert releases_knowing(GEMMA4)[0] == "0.3.21"
    assert releases_knowing([]) == list(recipes.releases().archives)


@pytest.mark.parametrize(
    ("names", "installed", "outcome", "command", "words"),
    [
        (GEMMA4, "0.3.16", "later", f"{SETUP} --engine-version {newest_known()}", "will do is 0.3.21"),
        (GEMMA4, None, "later", f"{SETUP} --engine-version {newest_known()}", "will do is 0.3.21"),
        (GEMMA4, "0.3.21", "known", f"{SETUP} --engine-version {newest_known()}", "Try"),
        (GEMMA4, newest_known(), "known", None, "no newer release"),
        ([SPLIT_EXPERTS], "0.3.16", "earlier", f"{SETUP} --engine-version 0.3.1", "newer conversion"),
        ([Name("tensor-type", "q4_0_4_4")], None, "earlier", f"{SETUP} --engine-version 0.3.2", "the last"),
        ([*GEMMA4, Name("tensor-type", "31")], "0.3.21", "earlier", None, "newer conversion"),
        (QWEN3VL, "0.3.16", "fork", f"{SETUP} --fork jamepeng", "from its 0.3.16"),
        ([Name("handler", "NoChatHandler")], "0.3.16", "none", None, "spelling"),
        ([Name("architecture", "made-up")], "0.3.16", "none", None, "No release loads it yet"),
        ([Name("architecture", "made-up")], "9.0.0", "none", None, "nor the installed 9.0.0"),
    ],
)
def test_advice(names, installed, outcome, command, words):
    advice = release_advice(names, installed)
    assert advice.outcome == outcome
    assert list(advice.fix.commands) == list(filter(None, [command]))
    assert words in advice.fix.text


def test_the_projects_range_is_kept_if_a_release_in_it_will_do():
    assert release_advice(GEMMA4, "0.3.16", allowed="<0.3.30").release == "0.3.29"
    assert release_advice(GEMMA4, "0.3.16", allowed="<0.3.17").release == newest_known()


def test_a_forks_user_is_not_sent_to_the_maintainers_releases():
    fork = Fork("0.3.15", "JamePeng/llama-cpp-python")
    assert release_advice(GEMMA4, fork.version, fork=fork).fix.commands == ()
    assert release_advice(QWEN3VL, fork.version, fork=fork).fix.commands == (
        f"{SETUP} --fork jamepeng --upgrade",
    )


def test_a_name_that_went_and_came_back_has_two_spans():
    known = {"0.3.9": {"a", "b"}, "0.3.10": {"b"}, "0.3.11": {"a"}}
    text = history_text("releases", {version: {"projector": names} for version, names in known.items()})
    assert '"a" = "0.3.9-0.3.9 0.3.11-"\n"b" = "0.3.9-0.3.10"' in text
