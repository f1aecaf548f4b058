"""Both groups through the real command, in environments of their own."""

from pathlib import Path

import pytest

from support.extensions import build_caller, build_library
from support.running import run_check
from trainworthy import Job
from trainworthy.core.context import Context
from trainworthy.subjects.frameworks.checks import devices
from trainworthy.subjects.frameworks.devices import Accelerators, FrameworkBuild
from trainworthy.subjects.frameworks.measure import kernels_of
from trainworthy.subjects.gpu.inventory import GpuInventory

# Without NumPy, with wrong fp16 products, and with a bf16 product that ends the process.
FAULTY_KERNELS = """
    import os, signal, sys

    if "-c" in sys.argv:  # in workers
        sys.modules["numpy"] = None
        import torch

        def mm(a, b):
            if a.dtype == torch.bfloat16:
                os.kill(os.getpid(), signal.SIGILL)
            product = torch.mm(a, b, out=a.new_empty(0))
            return product * 1.05 if a.dtype == torch.float16 else product

        library = torch.library.Library("aten", "IMPL")
        library.impl("mm", mm, "CPU")
"""


def check(environment, *arguments, select="torch,jax"):
    return run_check("--python", environment.python, "--select", select, *arguments)


def test_a_crash_and_wrong_numbers_cost_their_dtypes_alone(overlay):
    overlay.write("sitecustomize.py", FAULTY_KERNELS)
    run = check(overlay, "--device", "cpu", select="torch")
    assert (run.ids("fail"), run.ids("warn")) == (["torch.matmul"], ["torch.bf16"]), run.text
    assert "multiplying bf16 matrices on cpu" in run.result("torch.bf16")["summary"]
    assert run.report["recommended"] == {"device": "cpu", "dtype": "fp32", "attention": "flash"}

    run = check(overlay, "--device", "cpu", "--dtype", "bf16", select="torch")
    assert run.ids("fail") == ["torch.dtype"], run.text


def test_an_absent_framework_fails_only_when_it_is_named(bare):
    assert check(bare).ids("fail", "warn", "error") == []
    assert check(bare, "--framework", "jax").ids("fail", "warn", "error") == ["jax.import"]


def test_an_import_that_raises_is_one_failure_with_its_cause(bare):
    bare.write("torch/__init__.py", "raise OSError('libcudnn.so.9: cannot open shared object')")
    run = check(bare)
    assert run.ids("fail", "warn", "error") == ["torch.import"]
    assert "libcudnn.so.9" in run.result("torch.import")["summary"]


def test_a_cpu_only_framework_leaves_cuda_to_the_other(overlay):
    import torch

    if torch.backends.cuda.is_built():
        pytest.skip("needs a CPU-only build of torch")
    assert check(overlay, "--device", "cuda").ids("fail") == ["torch.device"]
    overlay.write("jax_plugins/xla_cuda12/__init__.py", "def initialize(): pass")
    run = check(overlay, "--device", "cuda")
    assert run.result("torch.device")["status"] == "skip"
    assert run.ids("fail") == ["jax.device"]  # it has the plugin, and finds no GPU


@pytest.mark.parametrize(
    ("with_cuda", "statuses"),
    [
        ("jax", {"torch": "skip"}),
        ("torch", {"jax": "warn"}),
        (None, {"torch": "fail", "jax": "skip"}),
    ],
)
def test_a_script_that_imports_both_needs_cuda_in_one(monkeypatch, with_cuda, statuses):
    script = Path("train.py").absolute()
    script.write_text("import jax\nfrom torch.utils.data import DataLoader\n")
    monkeypatch.setattr(devices, "is_built_for_gpus", lambda name: name == with_cuda)
    for name, status in statuses.items():
        monkeypatch.setattr(kernels_of(name), "find_accelerators", Accelerators)
        job, build = Job(script=script, device="cuda"), FrameworkBuild(framework=name, version="1")
        (outcome,) = devices.try_devices(job, build, GpuInventory(), Context())
        assert outcome.status == status


def test_a_broken_dependency_is_one_failure_that_names_it(bare):
    bare.write("torch/__init__.py", "import numpy")
    bare.write("numpy/__init__.py", "raise ImportError('its build is damaged')")
    bare.install("numpy", "2.1.0")
    Path("train.py").write_text("import numpy, torch")
    run = check(bare, "--script", "train.py", select="torch,imports")
    assert run.ids("fail", "warn", "error") == ["torch.import"], run.text
    assert "importing numpy raises" in run.result("torch.import")["summary"]
    assert run.result("torch.import")["fix"].endswith("--force-reinstall --no-deps numpy==2.1.0")


def test_a_library_path_that_breaks_the_import_is_the_fix(bare, tmp_path):
    for folder, source in (("own", "void needed(void) {}"), ("other", "")):
        build_library(tmp_path / folder / "libdep.so", source, "-Wl,-soname,libdep.so")
    flags = (tmp_path / "own/libdep.so", f"-Wl,--enable-new-dtags,-rpath,{tmp_path}/own")
    build_caller(bare.site_packages, "torch", "needed", *flags)
    options = ("--python", bare.python, "--select", "torch.import")
    run = run_check(*options, env={"LD_LIBRARY_PATH": tmp_path / "other"})
    assert run.result("torch.import")["fix"] == "unset LD_LIBRARY_PATH", run.text
    (tmp_path / "own/libdep.so").unlink()
    run = run_check(*options, env={"LD_LIBRARY_PATH": tmp_path / "other"})
    assert "--force-reinstall torch" in run.result("torch.import")["fix"], run.text


@pytest.mark.parametrize(
    "flag",
    [pytest.param("--xla_removed_long_ago=true", marks=pytest.mark.slow), "--xla_dump_hlo_as_text"],
)
def test_a_flag_that_xla_refuses_is_one_failure_that_names_it(flag):
    sound = "--xla_force_host_platform_device_count=2"
    run = run_check("--select", "jax.device", env={"XLA_FLAGS": f"{sound} {flag}"})
    result = run.result("jax.device")
    if "removed" in flag:
        assert (result["status"], result["fix"]) == ("fail", f"export XLA_FLAGS={sound}"), run.text
        assert f"refuses {flag} in XLA_FLAGS" in result["summary"]
    else:
        assert result["status"] == "pass", run.text
