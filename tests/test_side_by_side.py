"""An engine's files download at the same time, and are reported in order from the caller's thread."""

import json
import signal
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

import pytest
from llama_doctor.cache import Cache
from llama_doctor.progress import EventProgress, ProgressEvent
from llama_doctor.sources.side_by_side import Job, side_by_side
from llama_doctor.sources.workspace import Workspace

from .support import archives
from .support.archives import RELEASE, TAG

NAME = f"llama-{TAG}-bin-ubuntu-cuda-12.8-x64.tar.gz"
SETUP = ("setup", "--yes", "--no-compile", "--backend", "cuda", "--engine-version", RELEASE)
LONGEST_WAIT_S = 60


class _Holding(SimpleHTTPRequestHandler):
    """Sends no archive's body before all three have been asked for, and the test too is ready."""

    def copyfile(self, source, output):
        if self.path.endswith(".tar.gz"):
            self.server.all_asked.wait(LONGEST_WAIT_S)
            self.server.may_send.wait(LONGEST_WAIT_S)
        super().copyfile(source, output)

    def log_message(self, *_):
        pass


@pytest.fixture
def holding(compiler, mirror, tmp_path):
    mirror.list_builds("ubuntu-cuda-12.8-x64")
    mirror.publish(archives.libraries(tmp_path / "made", cuda_arch=89), NAME)
    mirror.publish(tmp_path / "made-cuda", f"cudart-{NAME}")
    archives.binding_source(mirror.folder / "simple/llama-cpp-python")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Holding, directory=str(mirror.folder)))
    server.was_asked, server.may_send = threading.Event(), threading.Event()
    server.all_asked = threading.Barrier(3, server.was_asked.set)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
    yield server
    server.may_send.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def card(doctor, holding, mirror, tmp_path):
    # These archives need the C library of Ubuntu 24.04, which the stand-in does not.
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os\nos.confstr = lambda _: 'glibc 2.39'\n")
    url = f"http://127.0.0.1:{holding.server_port}"
    return doctor.with_nvidia(driver="560.35.03", cuda="12.6").with_env(
        PYTHONPATH=tmp_path / "site",
        LLAMA_DOCTOR_ARCHIVE_TABLE=mirror.table,
        LLAMA_DOCTOR_ARCHIVE_MIRROR=url,
        PIP_NO_INDEX=None,
        PIP_INDEX_URL=f"{url}/simple",
    )


def test_three_files_arrive_together_and_are_reported_in_turn(card, venv, holding):
    holding.may_send.set()
    result = card(*SETUP, "--progress", "json")
    assert (result.summary, holding.was_asked.is_set()) == ((0, "gpu", None), True)
    events = [json.loads(line) for line in result.stderr.splitlines() if line.startswith("{")]
    turns = [
        list(turn) for step, turn in groupby(events, lambda event: event["step"]) if "Downloading" in step
    ]
    assert len({turn[0]["step"] for turn in turns}) == len(turns) == 5  # with the two hashes
    assert all(turn[-1]["done_bytes"] == turn[-1]["total_bytes"] > 0 for turn in turns)


@pytest.mark.slow
def test_ctrl_c_stops_them_all_and_the_next_run_succeeds(card, venv, holding):
    interruptible = partial(signal.signal, signal.SIGINT, signal.default_int_handler)  # also under nohup
    with card.start(*SETUP, "--json", preexec_fn=interruptible) as running:
        assert holding.was_asked.wait(LONGEST_WAIT_S)
        running.send_signal(signal.SIGINT)
        _, errors = running.communicate(timeout=LONGEST_WAIT_S / 2)
    assert (running.returncode, "Traceback" in errors, venv.packages) == (130, False, [])
    holding.may_send.set()
    assert card(*SETUP).summary == (0, "gpu", None)


@pytest.mark.slow
def test_an_archive_that_is_not_there_starts_no_other_download(card, venv, mirror, tmp_path):
    for path in (mirror.folder / TAG).glob(f"{NAME}*"):
        path.unlink()
    assert card(*SETUP).cause == "download-failed"
    assert not list(tmp_path.glob("cache/downloads/*/*"))


@contextmanager
def started(work, tell):
    workspace = Workspace(Cache.empty(), EventProgress(tell))
    job = Job(work, workspace)
    with side_by_side(workspace, job) as first:
        with first.progress.task("first", in_bytes=True):
            pass
        yield job


def test_a_failed_download_is_not_reported_as_finished():
    def fail(workspace):
        with workspace.progress.task("second", in_bytes=True) as advance:
            advance(1, 10)
            raise OSError("cut")

    told = []
    with started(fail, lambda event: told.append((event, threading.current_thread()))) as job:
        job.wait()
        with pytest.raises(OSError, match="cut"):
            job.result()
    assert told == [(ProgressEvent("second", 1, 10), threading.current_thread())]


def test_a_callback_that_raises_stops_the_worker():
    has_ended = threading.Event()

    def endless(workspace):
        try:
            with workspace.progress.task("second", in_bytes=True) as advance:
                while not has_ended.wait(0.01):
                    advance(1, 10)
        finally:
            has_ended.set()

    def cancel(event):
        raise LookupError(event.step)

    with pytest.raises(LookupError, match="second"), started(endless, cancel) as job:
        job.result()
    assert has_ended.wait(LONGEST_WAIT_S)
