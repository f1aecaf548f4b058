"""The rules on written-down readings, for hardware that a test machine lacks."""

from dataclasses import replace

import pytest

from trainworthy.subjects.frameworks import device_rules
from trainworthy.subjects.frameworks import rules as arithmetic
from trainworthy.subjects.frameworks.device_rules import DeviceSearch
from trainworthy.subjects.frameworks.devices import (
    Accelerators,
    ComputeDevice,
    FrameworkBuild,
    choose_devices,
)
from trainworthy.subjects.frameworks.readings import (
    Declined,
    DefaultAttention,
    Distance,
    DtypeReadings,
    Measured,
    Raised,
    Summed,
)
from trainworthy.subjects.frameworks.tolerances import grade_attention, grade_matmul

ROUNDING = {"fp32": 4e-7, "bf16": 1.7e-3, "fp16": 2.1e-4}
T4 = ComputeDevice(framework="torch", id="cuda:0", name="Tesla T4", capability="7.5")
A100 = replace(T4, name="NVIDIA A100", capability="8.0")
JAX_A100 = replace(A100, framework="jax")
MI250 = replace(T4, name="AMD Instinct MI250", capability=None, architecture="gfx90a:sramecc+")
MI300 = replace(MI250, name="AMD Instinct MI300X", architecture="gfx942")
CUDA_BUILD = FrameworkBuild(
    framework="torch",
    version="2.13.0+cu130",
    built_for=("cuda",),
    cuda="13.0",
    architectures=("sm_75", "sm_80", "sm_90", "sm_100"),
)
SEARCH = DeviceSearch(build=CUDA_BUILD, accelerators=Accelerators(), python="python")
REFUSED = Declined("No available kernel.")


def reading(dtype, error=None, element=None, is_gradient=False):
    error = error or ROUNDING[dtype]
    return Measured({"the result": Distance(dtype, error, element or 2 * error, is_gradient)})


def gpu(device, changes=None, **job):
    readings = {}
    fused, plain = ("flash", "math") if device.framework == "torch" else ("cudnn", "xla")
    for dtype in ROUNDING:
        has_fused = dtype != "fp32" and device is not T4
        healthy = DtypeReadings(
            matmul=reading(dtype),
            attention={fused: reading(dtype) if has_fused else REFUSED, plain: reading(dtype)},
            accumulator=None if dtype == "fp32" else Summed(1020),
        )
        readings[dtype] = replace(healthy, **(changes or {}).get(dtype, {}))
    return arithmetic.Evidence(device, readings, **job)


def problems(evidence):
    rules = ("matmul", "accumulation", "attention", "dtype")
    statuses = {rule: getattr(arithmetic, f"judge_{rule}")(evidence).status for rule in rules}
    return {rule: status for rule, status in statuses.items() if status in ("warn", "fail")}


@pytest.mark.parametrize(
    ("found", "grade"),
    [
        pytest.param(reading("bf16", 1.7e-3), "correct", id="rounding-alone"),
        pytest.param(reading("bf16", 3.3e-3), "coarse", id="truncating-store"),
        pytest.param(reading("bf16", 9.4e-3), "wrong", id="narrow-accumulator"),
        pytest.param(reading("bf16", 1.8e-3, 0.3), "wrong", id="corrupt-element"),
        pytest.param(reading("fp32", 5e-4, 2.5e-3), "coarse", id="tf32-though-off"),
        pytest.param(reading("fp32", 5e-6, 2e-3), "wrong", id="outlier-within-tf32"),
        pytest.param(reading("fp32", 2.4e-3), "wrong", id="inputs-cut-to-bf16"),
    ],
)
def test_matmul_grades(found, grade):
    assert grade_matmul(found, A100).grade == grade


def test_attention_gradients_get_twice_the_room():
    assert grade_attention(reading("bf16", 3e-2), A100).grade == "wrong"
    assert grade_attention(reading("bf16", 3e-2, is_gradient=True), A100).grade == "coarse"


TF32 = {"fp32": {"matmul": reading("fp32", 5e-4)}}
NO_BF16 = {"bf16": {"matmul": Declined("ALG_DOT_BF16_BF16_F32 is not supported")}}
SPLIT_SUMS = {"bf16": {"accumulator": Summed(1024, 1020)}}
BAD_FLASH = {"bf16": {"attention": {"flash": reading("bf16", 0.5), "math": reading("bf16")}}}
BAD_BF16 = {"bf16": {"matmul": reading("bf16", 0.1)}}
BAD_FP16 = {"fp16": {"matmul": reading("fp16", 6.2e-3)}}
THROUGH_BF16 = {"fp16": {"matmul": reading("fp16", 6.2e-3, is_gradient=True)}}


def bf16_attention(default=None, **backends):
    return {"bf16": {"attention": backends, "default_attention": default}}


SOUND = reading("bf16")
FLASH_RAISES = bf16_attention(
    DefaultAttention(("flash",), "oops"), flash=Raised("oops"), math=SOUND
)
NO_PLANS = bf16_attention(DefaultAttention(("cudnn",), "no plans"), flash=SOUND, cudnn=REFUSED)
NO_PLANS_UNCHOSEN = bf16_attention(DefaultAttention(("flash",)), flash=SOUND, cudnn=REFUSED)
CUDNN_RAISES = bf16_attention(cudnn=Raised("CUDNN_STATUS_INTERNAL_ERROR"), xla=SOUND)
BAD_CUDNN = bf16_attention(cudnn=reading("bf16", 0.5), xla=SOUND)


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        pytest.param(gpu(A100, dtype="bf16", attention="flash"), {}, id="healthy"),
        pytest.param(gpu(A100, attention="flash"), {}, id="flash-in-any-dtype"),
        pytest.param(gpu(A100, dtype="fp32", attention="flash"), {"attention": "fail"}, id="fp32"),
        pytest.param(gpu(A100, attention="flsh"), {"attention": "warn"}, id="misspelt"),
        pytest.param(gpu(A100, attention="flex_attention"), {}, id="known-but-unprobed"),
        pytest.param(gpu(replace(A100, tf32=True), TF32), {}, id="tf32-on"),
        pytest.param(gpu(A100, TF32), {"matmul": "warn"}, id="tf32-off"),
        pytest.param(gpu(T4), {}, id="t4"),
        pytest.param(gpu(T4, dtype="fp16"), {}, id="t4-fp16"),
        pytest.param(gpu(T4, dtype="bf16"), {"dtype": "fail"}, id="t4-bf16"),
        pytest.param(gpu(T4, attention="flash"), {"attention": "fail"}, id="t4-flash"),
        pytest.param(gpu(T4, dtype="bf16", attention="flash"), {"dtype": "fail"}, id="one-cause"),
        pytest.param(gpu(T4, NO_BF16), {}, id="missing-and-unused"),
        pytest.param(gpu(T4, NO_BF16, dtype="bf16"), {"dtype": "fail"}, id="missing-and-used"),
        pytest.param(gpu(A100, SPLIT_SUMS), {"accumulation": "warn"}, id="cured-by-a-flag"),
        pytest.param(gpu(A100, BAD_FLASH), {"attention": "fail"}, id="wrong-flash"),
        pytest.param(gpu(A100, BAD_FLASH, dtype="fp16"), {"attention": "warn"}, id="other-dtype"),
        pytest.param(gpu(A100, BAD_FLASH, attention="math"), {"attention": "warn"}, id="other-one"),
        pytest.param(gpu(A100, FLASH_RAISES), {"attention": "warn"}, id="raises-unused"),
        pytest.param(gpu(A100, FLASH_RAISES, dtype="bf16"), {"attention": "fail"}, id="raises"),
        pytest.param(gpu(A100, NO_PLANS, dtype="bf16"), {"attention": "fail"}, id="default-raises"),
        pytest.param(
            gpu(A100, NO_PLANS, dtype="bf16", attention="flash"),
            {"attention": "warn"},
            id="default-avoided",
        ),
        pytest.param(gpu(A100, NO_PLANS, dtype="fp16"), {"attention": "warn"}, id="default-unused"),
        pytest.param(gpu(A100, NO_PLANS_UNCHOSEN, dtype="bf16"), {}, id="not-the-default"),
        pytest.param(
            gpu(JAX_A100, CUDNN_RAISES, dtype="bf16"), {"attention": "warn"}, id="jax-xla"
        ),
        pytest.param(gpu(JAX_A100, BAD_CUDNN, dtype="bf16"), {"attention": "warn"}, id="jax-wrong"),
        pytest.param(
            gpu(JAX_A100, CUDNN_RAISES, dtype="bf16", attention="cudnn"),
            {"attention": "fail"},
            id="jax-cudnn",
        ),
        pytest.param(gpu(MI250, THROUGH_BF16), {}, id="mi250"),
        pytest.param(gpu(MI300, THROUGH_BF16), {"matmul": "fail"}, id="mi300"),
        pytest.param(gpu(MI250, BAD_FP16), {"matmul": "fail"}, id="mi250-forward"),
        pytest.param(gpu(T4, BAD_BF16), {"matmul": "warn"}, id="wrong-but-only-emulated"),
        pytest.param(gpu(A100, BAD_BF16), {"matmul": "fail"}, id="wrong-and-native"),
    ],
)
def test_each_fault_gives_one_problem_and_only_to_the_job_it_hurts(evidence, expected):
    assert problems(evidence) == expected


def test_emulated_bf16_names_the_card_and_the_way_out():
    outcome = arithmetic.judge_dtype(gpu(T4, {"bf16": {"slowdown": 9.1}}, dtype="bf16"))
    assert all(word in outcome.summary for word in ("Tesla T4", "7.5", "9.1x"))
    assert "fp16-mixed" in outcome.fix


@pytest.mark.parametrize(
    ("kind", "facts", "native"),
    [
        ("cuda", {"capability": "6.1"}, ["fp32"]),
        ("cuda", {"capability": "7.5"}, ["fp32", "fp16"]),
        ("cuda", {"capability": "12.0"}, ["fp32", "bf16", "fp16"]),
        ("cuda", {"architecture": "gfx906:sramecc+"}, ["fp32", "fp16"]),
        ("cuda", {"architecture": "gfx90a:sramecc+"}, ["fp32", "bf16", "fp16"]),
        ("tpu", {}, ["fp32", "bf16"]),
        ("cpu", {"features": ["amx_bf16"]}, ["fp32", "bf16"]),
        ("cpu", {"features": []}, ["fp32"]),
    ],
)
def test_native_dtypes(kind, facts, native):
    assert ComputeDevice(framework="torch", id=kind, **facts).native_dtypes == native


@pytest.mark.parametrize(
    ("capability", "architecture", "runs"),
    [
        ("8.9", "sm_80", True),
        ("8.0", "sm_86", False),
        ("12.0", "sm_100", False),
        ("12.0", "compute_90", True),
        ("12.0", "compute_90a", False),
        ("9.0", "sm_90a", True),
    ],
)
def test_which_kernels_serve_a_card(capability, architecture, runs):
    assert device_rules.has_kernels_for(capability, [architecture]) is runs


@pytest.mark.parametrize(
    ("asked", "found", "gpus", "chosen"),
    [
        ("auto", {}, None, ["cpu"]),
        ("auto", {"cuda": 2}, None, ["cuda:0", "cuda:1"]),
        ("auto", {"mps": 1}, None, ["mps"]),
        ("cuda", {"cuda": 4}, 1, ["cuda:0"]),
        ("cuda:1", {"cuda": 2}, None, ["cuda:1"]),
        ("cuda:2", {"cuda": 2}, None, []),
        ("mps", {"cuda": 2}, None, []),
    ],
)
def test_the_jobs_devices(asked, found, gpus, chosen):
    assert choose_devices(asked, found, gpus) == chosen


@pytest.mark.parametrize(
    ("found", "visible", "cause"),
    [
        (Accelerators({"cuda": 2}), None, "sees 2 GPUs"),
        (Accelerators(), "", "CUDA_VISIBLE_DEVICES=''"),
        (Accelerators(reason="the driver is too old"), "0", "too old"),
        (Accelerators(is_cpu_forced=True), None, "JAX_PLATFORMS=cpu"),
    ],
)
def test_an_absent_gpu_names_its_cause(found, visible, cause):
    search = SEARCH._replace(accelerators=found, visible_devices=visible)
    outcome = device_rules.judge_absence("cuda:3", search)
    assert outcome.status == "fail"
    assert cause in outcome.summary


def test_a_launch_decides_and_the_architectures_only_explain():
    v100 = replace(T4, name="Tesla V100", capability="7.0")
    assert device_rules.judge_usable(v100).status == "pass"
    outcome = device_rules.judge_failed_launch(v100, "no kernel image is available", SEARCH)
    assert outcome.status == "fail"
    assert "sm_75" in outcome.summary
    assert "sm_70" in outcome.fix


def test_a_job_with_no_gpus_gets_the_cpu_beside_one():
    assert choose_devices("auto", {"cuda": 2}, gpus=0) == ["cpu"]
    assert choose_devices("auto", {"cuda": 2}, gpus=1) == ["cuda:0"]


@pytest.mark.parametrize(("error", "grade"), [(5e-3, "correct"), (5e-2, "wrong")])
def test_split_sums_excuse_only_as_much_as_rounding_their_parts_can(error, grade):
    assert (
        grade_matmul(replace(reading("bf16", error), strict=reading("bf16")), A100).grade == grade
    )


def test_a_second_fault_is_named_beside_the_first():
    wrong = {dtype: {"matmul": reading(dtype, 0.5)} for dtype in ("bf16", "fp16")}
    summary = arithmetic.judge_matmul(gpu(T4, wrong, dtype="fp16")).summary
    assert summary.startswith("fp16 matmul on")
    assert summary.endswith("Also at fault: bf16 matmul.")
