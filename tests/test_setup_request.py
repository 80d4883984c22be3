"""A request written as flags is the same request when `setup` reads them."""

from dataclasses import fields

from llama_doctor.cli.setup_command import setup
from llama_doctor.findings import GpuPolicy
from llama_doctor.planning.plan import SetupRequest
from typer import Typer
from typer.main import get_command

EVERY_CHOICE = SetupRequest(
    backend="cuda",
    engine_version="0.3.38",
    cuda_arch="86,89",
    toolchain="system",
    wheel="my wheel.whl",
    libraries="libraries.zip",
    wheelhouse="house",
    variant="cuda-1",
    extras=("server", "test"),
    from_source=True,
    no_compile=True,
    cpu_fallback=True,
    offline=True,
    policy=GpuPolicy(required=True, allow_software=True),
    fork="jamepeng",
    upgrade=True,
    model="a model.gguf",
    replace_fork=True,
    break_system_packages=True,
)


def test_the_defaults_need_no_flag():
    assert SetupRequest().words() == []


def test_setup_reads_back_every_choice():
    app = Typer()
    app.command()(setup)
    read = get_command(app).make_context("setup", EVERY_CHOICE.words()).params
    read["policy"] = GpuPolicy(required=read["require_gpu"], allow_software=read["allow_software_gpu"])
    read["extras"] = tuple(read["extras"])
    for choice in fields(SetupRequest):
        assert read[choice.name] == getattr(EVERY_CHOICE, choice.name) != choice.default, choice.name
