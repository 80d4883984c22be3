"""explain: the rules on logs of our own and on public ones, the forms that logs come in, and the command."""

import gzip
import io
import json
import re
import subprocess
import textwrap
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_doctor import findings
from llama_doctor.evidence.logs import rules
from llama_doctor.evidence.logs.explanation import explain_stream, explain_text
from llama_doctor.evidence.logs.fixes import Situation, fix_text, fixes, in_terms_of
from llama_doctor.evidence.logs.known import KnownRun
from llama_doctor.evidence.logs.rules import Sentence, applications, compiled, folded
from llama_doctor.evidence.logs.scanning import CHUNK, batches, scan
from llama_doctor.findings import GpuPolicy

PUBLIC = Path(__file__).parents[2] / "shared/logs"
OUT_OF_MEMORY = "ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory\n"
VALUES = dict.fromkeys(
    (
        "turn_on",
        "module",
        "package",
        "tokens",
        "inside",
        "named",
        "folder",
        "release",
        "first_release",
        "trained_context",
    ),
    "x",
)


def read_cases(name):
    parts = re.split(r"(?m)^=== (.+)\n", (Path(__file__).parent / "logs" / name).read_text("utf-8"))
    return list(zip(parts[1::2], parts[2::2], strict=True))


CASES = read_cases("messages.txt") + read_cases("runs.txt")
LINES = [(expected, line) for expected, lines in read_cases("lines.txt") for line in lines.splitlines()]
ADVICE = read_cases("fixes.txt") + read_cases("binding.txt")
ALL_LOGS = [log for _, log in CASES + LINES + ADVICE]
HEALTHY = next(log for expected, log in CASES if expected == "gpu")
SOFTWARE = next(log for expected, log in CASES if expected == "cpu vulkan-software-device")


def summary(result):
    return " ".join([result.verdict, *(f.code + "?" * (f.severity == "info") for f in result.findings)])


def explain_bytes(data):
    return explain_stream(io.BytesIO(data))


@pytest.mark.parametrize(("expected", "log"), CASES, ids=[expected for expected, _ in CASES])
def test_rule(expected, log):
    assert summary(explain_text(log)) == expected


def test_each_message_alone_gives_its_answer():
    answers = [(summary(explain_text(line)), expected, line) for expected, line in LINES]
    assert [answer for answer in answers if answer[0] != answer[1]] == []


@pytest.mark.parametrize(("heading", "log"), ADVICE, ids=lambda text: text[:50])
def test_the_fix_is_in_the_programs_terms(heading, log):
    expected, application, *phrases = heading.split(" | ")
    result = explain_text(log, known=KnownRun(shell="bash"))
    first = result.findings[0]
    advice = " ".join([first.message, first.fix.text, *first.fix.commands])
    assert (summary(result), str(result.facts.application)) == (expected, application)
    assert [phrase for phrase in phrases if (phrase[1:] in advice) != (phrase[0] == "+")] == [], advice


@pytest.mark.parametrize("name", [name for name, program in applications().items() if not program.managed])
def test_setup_is_never_advised_for_an_engine_that_it_does_not_manage(name):
    situation = Situation(
        applications()[name], frozenset({name}), {"library": "x", "variable": "x", "stray": "x"} | VALUES
    )
    signatures = [rule for rule in rules.rules() if isinstance(rule, rules.Signature)]
    for key in {*fixes(), *(signature.code for signature in signatures if not signature.fix)}:
        remedy = fix_text(key, situation) or findings.catalogue()[key].remedy
        assert not re.search(r"setup|--backend|--toolchain|--engine-version", remedy or ""), key


def test_a_finding_of_diagnose_gets_the_programs_own_fix():
    found = findings.finding("cpu-only-build", "No GPU backend.", commands=["llama-doctor setup"])
    reworded = in_terms_of("lm-studio", found, "windows")
    assert ("lms runtime select" in reworded.fix.text, reworded.fix.commands) == (True, ())
    assert in_terms_of("comfyui", found) == found


def test_the_fixes_use_known_names_terms_values_and_marks():
    signatures = [rule for rule in rules.rules() if isinstance(rule, rules.Signature)]
    chosen_in_code = {"system-library", "foreign-library", "more-output", "more-build-output"}
    chosen_in_code |= {"beyond-training", "newest-release", "later-release"}
    named = {signature.fix for signature in signatures if signature.fix} | chosen_in_code
    assert named <= fixes().keys() <= named | findings.catalogue().keys()
    terms = applications()["any"].terms.keys()
    assert {term for program in applications().values() for term in program.terms} == terms
    groups = {group for _, pattern, _ in rules.indexed_patterns() for group in compiled(pattern).groupindex}
    derived = {"override", "runtime", "layers", "all_layers", "right_name", "needed_context", "turn_on"}
    derived |= {"release", "fixed_in", "first_release", "newest_release"}
    marks = {rule.name for rule in rules.rules() if isinstance(rule, rules.Fact)} | applications().keys()
    marks |= {"observed", "verbose"}
    wordings = [*fixes().values(), *(term for app in applications().values() for term in app.terms.values())]
    for advice in wordings:
        assert set(re.findall(r"\{(\w+)\}", str(advice))) <= terms | groups | derived, advice
        conditional = [sentence for sentence in advice if isinstance(sentence, Sentence)]
        assert {mark for sentence in conditional for mark in sentence.needs + sentence.unless} <= marks


def test_every_pattern_of_every_rule_has_a_log():
    texts = [folded("\n".join(line[2] for batch in batches([log]) for line in batch)) for log in ALL_LOGS]
    patterns = [pattern for rule in rules.rules() for pattern in rule.patterns]
    assert [pattern for pattern in patterns if not any(map(compiled(pattern).search, texts))] == []


def test_the_signatures_use_known_codes_marks_and_fields():
    signatures = [rule for rule in rules.rules() if isinstance(rule, rules.Signature)]
    marks = {rule.name for rule in rules.rules() if isinstance(rule, rules.Fact)}
    known = findings.catalogue()
    assert {each.code for each in signatures} <= known.keys()
    assert {code for each in known for code in rules.about(each).follows} <= known.keys()
    assert {mark for each in signatures for mark in (*each.needs, *each.unless)} <= marks
    for rule, pattern, _ in rules.indexed_patterns():
        fields = set(re.findall(r"\{(\w+)\}", getattr(rule, "says", ""))) - {"why"}
        assert fields <= compiled(pattern).groupindex.keys(), pattern


def each_line(change):
    return lambda log: "".join(f"{change(line)}\n" for line in log.splitlines()).encode()


def cut_at(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


FORMS = {
    "powershell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda log: log.encode("utf-16-be"),
    "appended by powershell": lambda log: (
        b"start\r\n" + log.encode("utf-16-le") if log.isascii() else log.encode()
    ),
    "returns alone": lambda log: log.replace("\n", "\r").encode(),
    "no-break spaces": lambda log: log.replace(" ", "\xa0").encode(),
    "curly quotes": lambda log: re.sub(r"'([^'\n]*)'", "\u2018\\1\u2019", log).encode(),
    "colour": each_line(lambda line: "\x1b[1;31m" + line.replace(": ", ":\x1b[0m ", 1)),
    "progress": each_line(lambda line: f" 10%\r 90%\r\x1b[K{line}" if line else ""),
    "journald": each_line(lambda line: f"Mär 03 10:00:01 box app[77]: {line}"),
    "compose": each_line(lambda line: f"llm-1  | 2025-03-03T10:00:01.123456789Z {line}"),
    "buildkit": each_line(lambda line: f"#9 41.07 {line}"),
    "json": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "markdown": lambda log: b"It says:\n> ```text\n" + each_line(lambda line: f"> {line}")(log) + b"> ```\n",
    "cut at 80": cut_at(80),
    "cut at 120": cut_at(120),
    "wrapped at words": each_line(
        lambda line: textwrap.fill(line, 79, break_long_words=False, break_on_hyphens=False)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_does_not_change_the_answer(form):
    answers = [(summary(explain_bytes(FORMS[form](log))), expected, log) for expected, log in CASES]
    assert [answer for answer in answers if answer[0] != answer[1]] == []


@pytest.mark.parametrize(
    "folder", [PUBLIC, PUBLIC / "apps", PUBLIC / "h100", PUBLIC / "field"], ids=lambda folder: folder.name
)
def test_public_logs(folder):
    if not folder.is_dir():
        pytest.skip("../shared/logs is absent")
    labels = json.loads((folder / "expected.json").read_text("utf-8"))
    wrong = []
    for label in labels:
        result = explain_bytes((folder / label["file"]).read_bytes())
        cause = next((each.code for each in result.findings if each.severity != "info"), "none")
        verdicts = [label["verdict"], *label.get("also_ok_verdicts", [])]
        assert result.verdict != "gpu" or "gpu" in verdicts, label["file"]
        assert cause == "none" or (label["cause"], label["verdict"]) != ("none", "gpu"), label["file"]
        if "fix_says" in label:
            assert re.search(label["fix_says"], result.findings[0].fix.text), label["file"]
        if cause not in (label["cause"], *label["also_ok"]) or result.verdict not in verdicts:
            wrong.append((label["file"], result.verdict, cause))
    assert len(wrong) <= 0.03 * len(labels), wrong


def test_evidence_has_the_files_line_numbers_and_the_consequence():
    log = f"start\r\n\r\n1%\r2%\r\n{OUT_OF_MEMORY}llama_model_load: error loading model\n"
    assert explain_text(log).findings[0].evidence == (
        f"line 4: {OUT_OF_MEMORY.strip()}",
        "as a result, line 5: llama_model_load: error loading model",
    )


def test_a_lone_long_line_is_joined_to_the_next_only_through_a_known_word():
    cut = explain_text("CUDA error 100 at /a/b/ggml-cuda.cu:10: no CUDA-capable dev\nice is detected\n")
    whole = explain_text("CUDA error 2 at /a/b/c/d/ggml-cuda.cu:10: out of memory\ncurrent device: 0\n")
    assert cut.findings[0].evidence[0].startswith("lines 1-2:")
    assert whole.findings[0].evidence[0].endswith("out of memory")


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("before_the_end", [5, 55, 60, 2050])
def test_a_message_is_found_once_across_chunks(separator, before_the_end):
    filler = f"all is well{separator}" * CHUNK
    head = filler[: CHUNK - before_the_end - 1] + separator
    log = head + OUT_OF_MEMORY.replace("\n", separator) + filler[:20000]
    chunks = [log[:CHUNK], log[CHUNK:]]
    hits = [hit for hit in scan(batches(chunks)) if isinstance(hit.rule, rules.Signature)]
    hits = [hit for hit in hits if not hit.rule.tentative]
    assert [(hit.rule.code, hit.number) for hit in hits] == [("vram-exhausted", head.count("\n") + 1)]


@pytest.mark.parametrize("filler", [b"x" * 64, b"word " * 12 + b"\n"])
def test_memory_does_not_grow_with_the_log(filler):
    def peak(chunks):
        stream = io.BytesIO(filler * (chunks * CHUNK // len(filler)) + OUT_OF_MEMORY.encode())
        tracemalloc.start()
        try:
            assert summary(explain_stream(stream)) == "failed vram-exhausted"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3) * 1.5 > peak(12)


@pytest.mark.parametrize("padding", range(0, 400, 37))
def test_credentials_are_removed_wherever_a_line_is_cut(padding):
    address = "https://me:hunter2hunter2@files.example/a.whl?token=hunter2"
    log = f"{address} {'x' * padding} is not a supported wheel on this platform {'y' * padding} {address}"
    result = explain_text(log)
    assert "not a supported wheel" in result.findings[0].evidence[0]
    assert "hunter" not in repr(result)


@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from([line for _, log in CASES for line in log.splitlines()]) | st.text(), max_size=12
    )
)
def test_any_mixture_of_lines_has_a_sound_answer(lines):
    result = explain_text("\n".join(lines), GpuPolicy(required=True))
    assert result.verdict in ("gpu", "partial") or findings.has_error(result.findings)
    cited = [int(re.search(r"\d+", line)[0]) for each in result.findings for line in each.evidence]
    assert all(1 <= number <= len(re.split("[\r\n]", "\n".join(lines))) for number in cited)


LOADS = {
    "gpu": "offloaded 33/33 layers to GPU\nload_tensors: CUDA0 model buffer size = 4000.00 MiB",
    "partial": "offloaded 10/33 layers to GPU\nload_tensors: CUDA0 model buffer size = 1000.00 MiB",
    "unknown": "offloaded 33/33 layers to GPU",
    "cpu": "offloaded 0/33 layers to GPU\nload_tensors: CPU_Mapped model buffer size = 4000.00 MiB",
    "failed": f"loading model tensors\n{OUT_OF_MEMORY}llama_model_load: error loading model",
}
PREFIXES = {
    "compose": "{name}-1  | ",
    "compose with colours and times": "\x1b[36m{name}-1  | \x1b[0m2025-03-03T10:00:01.123456789Z ",
    "compose with container names": "{name} | ",
    "kubectl": "[pod/{name}-7d9f/server] ",
    "journald": "Mar 03 10:00:01 box {name}[77]: ",
    "journald with one program": "Mar 03 10:00:01 box python[{number}]: ",
    "router": "[{number}] ",
}


def load_of(model, verdict):
    start = f"llama_model_loader: loaded meta data with 30 key-value pairs and 291 tensors from {model}"
    return f"{start} (version GGUF V3 (latest))\nload_tensors: {LOADS[verdict]}\n"


@settings(max_examples=120)
@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(list(LOADS))), min_size=1, max_size=3),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(list(PREFIXES.values())),
    st.randoms(use_true_random=True),
)
def test_the_worst_of_each_services_last_loads_decides_however_they_interleave(services, prefix, random):
    queues, now = [], {}
    for index, loads in enumerate(services):
        name = ["chat", "embed", "rank"][index]
        now |= {f"/{name}/{model}.gguf": verdict for model, verdict in loads}
        log = "".join(load_of(f"/{name}/{model}.gguf", verdict) for model, verdict in loads)
        queues.append([prefix.format(name=name, number=40000 + index) + line for line in log.splitlines()])
    turns = [queue for queue in queues for _ in queue]
    random.shuffle(turns)
    result = explain_text("\n".join(queue.pop(0) for queue in turns), GpuPolicy(required=True))
    assert {model.path: model.verdict for model in result.models} == now
    assert result.verdict == max(now.values(), key=list(LOADS).index)
    assert findings.has_error(result.findings) == (result.verdict not in ("gpu", "partial"))


def said_by(prefix, log):
    return "".join(f"{prefix}{line}\n" for line in log.splitlines())


ON_CPU, ON_GPU, OTHER_ON_GPU = load_of("a.gguf", "cpu"), load_of("a.gguf", "gpu"), load_of("b.gguf", "gpu")
CHAT, REPLICA = "chat-1  | ", "chat-2  | "
FIRST, SECOND = "Mar 03 10:00:01 box python[70]: ", "Mar 03 10:00:09 box python[71]: "
SEVERAL = {
    "replicas": ("cpu", said_by(CHAT, ON_CPU) + said_by(REPLICA, ON_GPU)),
    "a restart": ("gpu", said_by(CHAT, load_of("a.gguf", "failed") + ON_GPU)),
    "a restart under systemd": ("gpu", said_by(FIRST, ON_CPU) + said_by(SECOND, ON_GPU)),
    "a long crash loop": (
        "gpu",
        "".join(said_by(f"box python[{pid}]: ", load_of("a.gguf", "failed")) for pid in range(100, 150))
        + said_by(SECOND, ON_GPU),
    ),
    "a process that goes on": (
        "cpu",
        said_by(FIRST, ON_CPU) + said_by(SECOND, ON_GPU) + said_by(FIRST, "eval time = 900.00 ms"),
    ),
    "a container that exits": (
        "gpu",
        said_by(CHAT, ON_CPU)
        + said_by(REPLICA, ON_GPU)
        + "chat-1 exited with code 0\n"
        + said_by(CHAT, OTHER_ON_GPU),
    ),
    "another container that exits": (
        "cpu",
        said_by(REPLICA, ON_GPU)
        + said_by(CHAT, ON_CPU)
        + "chat-2 exited with code 0\n"
        + said_by(CHAT, OTHER_ON_GPU),
    ),
    "a database's error": ("gpu", said_by(CHAT, ON_GPU) + "db-1    | FATAL:  role does not exist\n"),
    "a web page's exception": (
        "gpu",
        said_by(CHAT, ON_GPU) + said_by("web-1   | ", "Traceback (most recent call last):\nKeyError: 'a'"),
    ),
    "a service that cannot import": (
        "failed",
        said_by(REPLICA, "ModuleNotFoundError: No module named 'llama_cpp'") + said_by(CHAT, ON_GPU),
    ),
    "an engine with no model yet": (
        "gpu",
        said_by(CHAT, ON_GPU) + 'ollama-1  | msg="inference compute" id=0 library=cuda name="NVIDIA L4"\n',
    ),
    "levels are not services": ("gpu", said_by("WARNING | ", ON_CPU) + said_by("INFO    | ", ON_GPU)),
    "more services than are kept": (
        "cpu",
        said_by(CHAT, ON_CPU) + "".join(said_by(f"web-{number}  | ", ON_GPU) for number in range(300)),
    ),
    "more models than are kept": (
        "cpu",
        ON_CPU + "".join(load_of(f"{number}.gguf", "gpu") for number in range(50)),
    ),
}


@pytest.mark.parametrize("case", SEVERAL)
def test_several_services(case):
    verdict, log = SEVERAL[case]
    assert explain_text(log).verdict == verdict


def test_the_command_fails_for_one_service_on_the_cpu_and_names_it(doctor):
    (doctor.cwd / "all.log").write_text(said_by("embed-1  | ", ON_CPU) + said_by(CHAT, OTHER_ON_GPU))
    result = doctor("explain", "all.log", "--require-gpu")
    assert result.summary == (1, "cpu", "gpu-layers-zero")
    assert result.faults[0]["message"].startswith("In embed-1, a.gguf: ")
    assert result.json["log"]["models"] == [
        {"service": "embed-1", "path": "a.gguf", "verdict": "cpu", "first_line": 1},
        {"service": "chat-1", "path": "b.gguf", "verdict": "gpu", "first_line": 4},
    ]


def test_a_cpu_build_is_an_error_only_where_a_gpu_is_wanted():
    log = "AVX = 1 | BLAS = 0 |\n"
    results = (
        explain_text(log),
        explain_text(log, GpuPolicy(required=True)),
        explain_text(f"n_gpu_layers=20\n{log}"),
    )
    assert [result.findings[0].severity for result in results] == ["warning", "error", "error"]


def test_the_command_leads_with_the_verdict_and_keeps_text_inert(doctor):
    (doctor.cwd / "a b.log").write_text(f"\x1b]0;title\x07\u202e{OUT_OF_MEMORY}", "utf-16")
    result = doctor.text("explain", "a b.log", "--junit", "out.xml")
    assert (result.status, result.stdout.split()[:2]) == (1, ["Verdict:", "failed"])
    assert "line 1: \\u202eggml_backend" in result.stdout
    assert ElementTree.parse(doctor.cwd / "out.xml").find(".//failure").get("type") == "vram-exhausted"


def test_the_command_reads_a_pipe(doctor):
    process = doctor.start("explain", "-", "--json", "--require-gpu", stdin=subprocess.PIPE)
    answer = json.loads(process.communicate(HEALTHY)[0])
    assert (process.returncode, answer["verdict"], answer["findings"]) == (0, "gpu", [])
    assert (answer["log"]["devices"], answer["log"]["layers_offloaded"]) == (["NVIDIA GeForce RTX 3060"], 33)


def test_a_software_device_counts_only_when_allowed_and_is_named(doctor):
    (doctor.cwd / "run.log").write_text(SOFTWARE)
    result = doctor("explain", "run.log", "--allow-software-gpu")
    assert (result.summary, result.codes) == ((0, "gpu", None), ["vulkan-software-device"])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b" \r\n", "is empty"),
        (gzip.compress(HEALTHY.encode(), mtime=0), "binary data"),
        (b"GGUF\3\0\0\0", "is a model"),
        ("folder", "is a folder"),
        ("missing", "Cannot read"),
    ],
    ids=["empty", "compressed", "model", "folder", "missing"],
)
def test_what_is_not_a_log_is_refused(doctor, content, reason):
    if isinstance(content, bytes):
        (doctor.cwd / "input").write_bytes(content)
    elif content == "folder":
        (doctor.cwd / "input").mkdir()
    result = doctor("explain", "input")
    assert result.summary == (2, "unknown", "input-unreadable")
    assert reason in result.json["findings"][0]["message"]
