"""Platforms that cannot run here: their facts as the probes would meet them, and the plans that follow."""

import ctypes.util
import json
import os
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest
from llama_doctor import facts, recipes
from llama_doctor.engine_facts import Engine
from llama_doctor.machine import live
from llama_doctor.machine.gpus import usable_gpus
from llama_doctor.planning import cuda_rules
from llama_doctor.planning.backends import device_problem
from llama_doctor.sources.source import Wanted, require_suitable

from .support import machines, packages
from .support.machines import MSVC, WINDOWS, machine, plan_for, probe, root_cause
from .test_diagnose import CUDA_FOR_WINDOWS, WINDOWS_PYTHON

CHILDREN = Path(__file__).parents[1] / "doctor/machine/children"
EVERY_X86_FEATURE = facts.Cpu("Xeon", tuple(recipes.cpu().x86_64))
MSVC_2026 = replace(MSVC, version="19.51.36231")
RADEON = facts.Adapter("amd", "RX 7900 XTX", "discrete", "744c", "amdwddmg", "gfx1100")
HIP_SDK = facts.Rocm(r"C:\ROCm\7.1", "7.1", r"C:\ROCm\7.1\bin\clang++.exe")


def switched_off(plan):
    return {name.removeprefix("GGML_") for name, value in plan.defines.items() if value == "OFF"} - {"NATIVE"}


@pytest.mark.parametrize("compilers", [(MSVC,), ()])
def test_msvc_is_given_no_feature_that_it_cannot_compile(compilers):
    plan = plan_for(machine(system=WINDOWS, cpu=EVERY_X86_FEATURE, compilers=compilers))
    assert switched_off(plan) == {"AVX512_BF16", "AMX_TILE", "AMX_INT8", "AMX_BF16"}


def test_clang_cl_gets_no_avx_vnni_and_avx2_needs_what_its_switch_implies():
    clang_cl = facts.Compiler("clang", "19.1", "clang-cl", "clang-cl", chosen_by_user=True)
    assert "AVX_VNNI" in switched_off(
        plan_for(machine(system=WINDOWS, cpu=EVERY_X86_FEATURE, compilers=(clang_cl,)))
    )
    masked = facts.Cpu("A virtual CPU", ("sse4_2", "bmi2", "avx", "f16c", "avx2"))
    assert "AVX2" in switched_off(plan_for(machine(system=WINDOWS, cpu=masked, compilers=(MSVC,))))
    assert "AVX2" not in switched_off(plan_for(machine(cpu=masked)))


@pytest.mark.parametrize(("compilers", "toolkit"), [((MSVC_2026,), "13.3"), ((MSVC_2026, MSVC), "13.0")])
def test_visual_studio_2026_gets_a_toolkit_that_takes_it(compilers, toolkit):
    plan = plan_for(machine(system=WINDOWS, nvidia=machines.nvidia("8.9"), compilers=compilers))
    assert (plan.build.problem, plan.build.cuda.toolkit) == (None, toolkit)


def test_hip_on_windows_avoids_the_headers_that_clash():
    radeon = machine(
        system=WINDOWS, graphics=facts.Graphics((RADEON,)), toolkits=facts.Toolkits(rocm=(HIP_SDK,))
    )
    both = plan_for(replace(radeon, compilers=(MSVC_2026, MSVC)), backend="hip")
    assert (both.build.problem, both.build.compiler.msvc_version) == (None, MSVC.version)
    only_new = plan_for(replace(radeon, compilers=(MSVC_2026,)), backend="hip")
    assert root_cause(only_new) == "hip-msvc-header-clash"


def test_an_intel_mac_keeps_avx2_and_the_users_flags():
    mac = machine(system=replace(machines.MACOS, arch="x86_64"), variables={"CFLAGS": "-g"})
    defines = plan_for(mac).defines
    assert defines["CMAKE_CXX_FLAGS"] == "-mavx -mf16c -mfma -mavx2"
    assert defines["CMAKE_C_FLAGS"] == "-mavx -mf16c -mfma -mavx2 -g"
    # The binding's maintainers have no wheel for it, and llama.cpp has an archive.
    assert [engine.entry.name for engine in plan_for(mac, from_source=False).ready_made] == ["macos-x64"]
    assert "CMAKE_C_FLAGS" not in plan_for(replace(mac, cpu=machines.NEHALEM)).defines


def test_py_cpuinfo_answers_where_the_systems_files_do_not():
    flags = ["pni", "sse4_2", "bmi2", "avx", "osxsave", "f16c", "fma", "avx2"]
    only_avx_vnni = {"0.0": [7, 0, 0, 0], "1.0": [0] * 4, "7.0": [1, 0, 0, 0], "7.1": [1 << 4, 0, 0, 0]}
    queries = {"cpu_info": {"name": "Core i5", "flags": flags}, "cpuid": only_avx_vnni}
    expected = facts.Cpu("Core i5", (*machines.AVX2.features, "avx_vnni"))
    assert probe("windows", "AMD64", queries=queries).cpu == expected
    assert probe("freebsd", "amd64", queries=queries).cpu == expected
    assert probe(files={"/proc/cpuinfo": "flags : sse4_2\n"}, queries=queries).cpu.features == ("sse4_2",)


@pytest.mark.skipif(sys.platform != "linux", reason="compares with /proc/cpuinfo")
def test_the_real_py_cpuinfo_agrees_with_the_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("LLAMA_DOCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(live, "_TIMEOUT_S", 300)  # for a busy machine
    reported = probe("freebsd", "amd64", queries={"cpu_info": live.cpu_info()}).cpu
    kernels = probe(files={"/proc/cpuinfo": Path("/proc/cpuinfo").read_text()}).cpu
    known = {name for name, feature in recipes.cpu().x86_64.items() if feature.py_cpuinfo}
    assert set(reported.features or ()) == known.intersection(kernels.features or ())


def test_an_integrated_radeon_is_hidden_from_hip_on_windows():
    listed = [
        {"id": r"PCI\VEN_1002&DEV_744C", "name": "AMD Radeon RX 7900 XTX", "service": "amdwddmg"},
        {"id": r"PCI\VEN_1002&DEV_164E", "name": "AMD Radeon(TM) Graphics", "service": "amdwddmg"},
    ]
    in_hips_order = [listed[1]["name"], listed[0]["name"]]
    probed = probe(
        "windows", "AMD64", queries={"adapters": {"adapters": listed}, "hip": {"names": in_hips_order}}
    )
    plan = plan_for(probed, backend="hip", from_source=False)
    assert (plan.build.gfx_targets, plan.build.run_environment) == (
        ("gfx1100",),
        {"HIP_VISIBLE_DEVICES": "1"},
    )


def test_a_radeon_wheel_without_avx_is_taken_with_a_note(doctor, tmp_path):
    wheel = replace(CUDA_FOR_WINDOWS, backends=("cpu", "hip"), cuda_cubins=(), cuda_major=None)
    wheel = replace(wheel, gfx_targets=("gfx1100",), cpu_features=(), cpu_features_known=True)
    radeon = machine(system=WINDOWS, compilers=(), graphics=facts.Graphics((RADEON,)), target=WINDOWS_PYTHON)
    require_suitable(wheel, Wanted(plan_for(radeon, backend="hip", from_source=False), radeon, None))

    profile = machines.write_profile(
        tmp_path / "m.json", radeon, Engine(package="llama_cpp", library_dir="lib", binary=wheel)
    )
    result = doctor("diagnose", "--machine", profile)
    assert (result.status, result.cause) == (0, None)
    (note,) = (found for found in result.json["findings"] if found["code"] == "cpu-features-unused")
    assert "--from-source" in note["fix"]["text"]


def rocm_files(root, kernels):
    parts = ["lib/cmake/hip/x", "lib/cmake/hipblas/x", "lib/cmake/rocblas/x", "lib/llvm/bin/clang++", kernels]
    version = "#define HIP_VERSION_MAJOR 7\n#define HIP_VERSION_MINOR 14\n"
    return {f"{root}/{part}": "" for part in parts} | {f"{root}/include/hip/hip_version.h": version}


@pytest.mark.parametrize("root", ["/opt/rocm/core-7.14", "/usr/lib/python3.12/site-packages/_rocm_sdk_devel"])
def test_current_rocm_layouts_are_found(root):
    files = rocm_files(root, "lib/rocblas/library/gfx1100/TensileLibrary.dat") | {"/usr/bin/rocm-sdk": ""}
    (rocm,) = probe(files=files).toolkits.rocm
    assert (rocm.root, rocm.version, rocm.missing, rocm.rocblas_targets) == (root, "7.14", (), ("gfx1100",))


def test_wsl_lists_the_cards_that_windows_lends():
    lent = [
        {"vendor": "1002", "device": "744c", "name": "RX 7900 XTX", "memory_bytes": 24 << 30},
        {"vendor": "1002", "device": "ffff", "name": "A new APU", "memory_bytes": 0, "integrated": True},
        {"vendor": "8086", "device": "56a0", "name": "Arc A770", "memory_bytes": 16 << 30},
        {"vendor": "1414", "device": "008c", "name": "Microsoft Basic Render Driver", "memory_bytes": 0},
    ]
    adapters = [{"integrated": False} | adapter for adapter in lent]
    files = {"/dev/dxg": "", "/etc/os-release": "ID=ubuntu\n"}
    probed = probe(files=files, queries={"dxcore": {"adapters": adapters}}, release="6.6.0-mine")
    assert [gpu.name for gpu in usable_gpus(probed)] == ["RX 7900 XTX", "Arc A770"]
    plan = plan_for(replace(probed, compilers=(machines.gcc(),)), backend="hip")
    assert (root_cause(plan), plan.build.gfx_targets) == ("hip-sdk-not-found", ("gfx1100",))
    assert "--usecase=wsl" in plan.build.problem.fix.commands[0]


def test_the_dxcore_query_calls_the_right_methods(compiler, tmp_path):
    source = Path(__file__).parent / "rig/dxcore.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", "-o", tmp_path / "libdxcore.so", source], check=True)
    answer = subprocess.check_output(
        [sys.executable, CHILDREN / "ask_dxcore.py"], env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    )
    (card,) = probe(files={"/dev/dxg": ""}, queries={"dxcore": json.loads(answer)}).graphics.adapters
    assert (card.name, card.gfx, card.kind) == ("AMD Radeon RX 7900 XTX", "gfx1100", "discrete")
    assert card.vram_total_bytes == 24 << 30


def test_a_name_that_is_not_text_does_not_stop_the_nvml_query(compiler, tmp_path):
    rig = [sys.executable, Path(__file__).parent / "rig/with-nvidia", "--driver", "555.85", "--cuda", "12.5"]
    command = [*rig, "--gpu", "RTX,8.9,12288", "--state", "garbled", "--", sys.executable]
    nvml, cuda = (
        json.loads(
            subprocess.check_output([*command, CHILDREN / f"ask_{name}.py", sysconfig.get_path("purelib")])
        )
        for name in ("nvml", "cuda")
    )
    probed = probe(queries={"nvml": nvml, "cuda": cuda})
    assert (probed.nvidia.driver_version, probed.nvidia.cards[0].name) == ("555.85", "RTX")
    assert device_problem("cuda", probed, False) is None
    crashed = replace(probed, failures=(facts.ProbeFailure("NVML", "crashed with SIGSEGV"),))
    assert device_problem("cuda", crashed, False) is None


def cuda_answer(error):
    return {"library": True, "error": error, "cuda": 12040, "cards": []}


A100 = {"driver": "550.90", "cuda": 12040, "cards": [{"name": "A100-SXM4", "capability": "8.0"}]}
LOST = {"nvml": {"error": 999, "detail": "Unknown Error"}, "cuda": cuda_answer(100)}
JETSON_FILES = {"/etc/nv_tegra_release": "", "/proc/device-tree/model": "Acme carrier"}


@pytest.mark.parametrize(
    ("arguments", "code", "advice"),
    [
        ({"queries": LOST, "files": {"/.dockerenv": ""}}, "nvidia-driver-not-exposed", "cgroup"),
        ({"queries": LOST}, "nvidia-driver-state-broken", "Reboot"),
        ({"queries": {"nvml": A100, "cuda": cuda_answer(802)}}, "nvidia-driver-state-broken", "550.90"),
        (
            {"arch": "aarch64", "files": JETSON_FILES | {"/dev/nvmap": "denied"}},
            "gpu-device-permission",
            "video",
        ),
    ],
)
def test_diagnose_names_what_keeps_cuda_from_its_device(doctor, tmp_path, arguments, code, advice):
    result = doctor("diagnose", "--machine", machines.write_profile(tmp_path / "m.json", probe(**arguments)))
    assert result.cause == code
    assert advice in str(result.faults[0]["fix"])


def test_slurms_variables(doctor, tmp_path):
    variables = {"SLURM_JOB_ID": "7", "ROCR_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "2"}
    profile = machines.write_profile(
        tmp_path / "m.json", machine(nvidia=machines.nvidia("8.0"), variables=variables)
    )
    result = doctor("diagnose", "--machine", profile)
    assert (result.cause, result.codes[0]) == (None, "gpu-hidden")

    radeon = machine(graphics=facts.Graphics((RADEON,), kfd=True), variables=variables)
    assert device_problem("hip", radeon, False).fix.commands == ("unset CUDA_VISIBLE_DEVICES",)
    first = replace(radeon, variables=variables | {"CUDA_VISIBLE_DEVICES": "0"})
    assert device_problem("hip", first, False) is None


def test_a_jetson_never_gets_a_servers_cuda():
    # Its driver does not answer, as in a container that is being built.
    jetson = replace(probe(arch="aarch64", files=JETSON_FILES), compilers=(machines.gcc("11.4.0"),))
    assert plan_for(jetson, cuda_arch="87").build.problem.code == "cuda-toolkit-missing"
    for for_servers, usable in ((True, False), (False, True)):
        installed = facts.Toolkits(cuda=(machines.toolkit("12.6.85", for_arm_servers=for_servers),))
        plan = plan_for(replace(jetson, toolkits=installed), cuda_arch="87")
        assert (plan.build.problem is None) == usable
    assert cuda_rules.server_cuda_problem(jetson, "13.0")
    assert not cuda_rules.cubin_runs_on("86", "87")
    assert not cuda_rules.cubin_runs_on("87", "89")


@pytest.mark.parametrize("version", ["0.3.36", "0.3.38"])
@pytest.mark.parametrize(("name", "capability"), [("Orin", "8.7"), ("NVIDIA Thor", "11.0")])
def test_a_jetson_is_offered_no_ready_made_cuda_engine(name, capability, version):
    def offered(card):
        nvidia = replace(machines.nvidia(cuda="13.5"), cards=(card,))
        board = machine(system=replace(machines.UBUNTU, arch="aarch64"), cpu=facts.Cpu(), nvidia=nvidia)
        return plan_for(board, version, backend="cuda", from_source=False).ready_made

    assert offered(facts.NvidiaCard("GH200", "9.0"))
    assert offered(facts.NvidiaCard("NVIDIA GB10", "12.1", unified=True))
    assert not offered(facts.NvidiaCard(name, capability, unified=True))


def test_a_gb10_takes_cuda_13_alone():
    nvidia = replace(machines.nvidia(), cards=(facts.NvidiaCard("NVIDIA GB10", "12.1", unified=True),))
    spark = machine(system=replace(machines.UBUNTU, arch="aarch64"), cpu=facts.Cpu(), nvidia=nvidia)
    cuda = plan_for(spark).build.cuda
    assert (cuda.toolkit, cuda.architectures) == ("13.0", ("121a-real",))
    assert cuda_rules.server_cuda_problem(spark, "12.6")
    assert cuda_rules.server_cuda_problem(spark, "13.0") is None


def test_nvidias_vulkan_driver_is_told_what_it_lacks(doctor, compiler, tmp_path):
    """The stand-in for the driver needs a library that is then taken away."""
    if not ctypes.util.find_library("vulkan"):
        pytest.skip("there is no Vulkan loader")
    needed = packages.shared_library(tmp_path / "gone/libXext.so.99", "int draw;")
    source = "extern int draw; int use(void) { return draw; }"
    driver = packages.shared_library(tmp_path / "lib/libGLX_nvidia.so.0", source, needed)
    card = doctor.with_env(LD_LIBRARY_PATH=driver.parent).with_nvidia()
    (fault,) = card("plan", "--backend", "vulkan", "--require-gpu", "--offline").faults
    assert (fault["code"], "needs libXext.so.99" in fault["fix"]["text"]) == ("vulkan-driver-missing", True)
