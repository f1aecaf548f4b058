"""Each family of errors, caused for real where a CPU can cause it."""

import resource
import textwrap
import traceback

import pytest

from trainworthy.subjects.log.known_errors import KNOWN_ERRORS, match_error

SETUP = "import os, ctypes, pickle, socket, torch; from torch import nn; F = nn.functional\n"
REAL = {
    "missing-file": "torch.save({}, 'absent/model.pt')",
    "missing-module": "import flash_attn_absent",
    "binary-mismatch": "ctypes.CDLL('libcudart.so.0')",
    "driver-mismatch": "torch.zeros(1).cuda()",
    "host-allocation": "torch.empty(2**60, dtype=torch.uint8)",
    "disk-full": "open('/dev/full', 'wb', buffering=0).write(b'0')",
    "bad-argument": "nn.Linear(2, 2, biases=False)",
    "data-ran-out": "next(iter(torch.utils.data.DataLoader([])))",
    "code-error": "{}['labels']",
    "bad-record": "open('a.jpg', 'w').close(); import PIL.Image; PIL.Image.open('a.jpg')",
    "index-out-of-range": "nn.Embedding(4, 2)(torch.tensor([4]))",
    "label-out-of-range": "F.cross_entropy(torch.ones(1, 3), torch.tensor([3]))",
    "collation": "torch.utils.data.default_collate([torch.ones(2), torch.ones(3)])",
    "shape-mismatch": "nn.BatchNorm1d(2)(torch.ones(1, 2))",
    "device-or-dtype": "nn.Linear(2, 2)(torch.ones(2).double())",
    "no-gradient": "torch.ones(1).backward()",
    "autograd-graph": "y = torch.ones(1, requires_grad=True).exp(); y += 1; y.backward()",
    "grad-scaler": """
        layer, scaler = nn.Linear(1, 1).half(), torch.amp.GradScaler('cpu')
        scaler.scale(layer(torch.ones(1).half())).backward()
        scaler.step(torch.optim.SGD(layer.parameters()))""",
    "nan-loss": """
        weight = nn.Parameter(torch.ones(1)); weight.grad = torch.tensor([torch.nan])
        nn.utils.clip_grad_norm_([weight], 1, error_if_nonfinite=True)""",
    "multiprocessing": "pickle.dumps(socket.socket)[pickle.dumps((x for x in ''))]",
    "corrupt-checkpoint": "torch.save({}, 'a.pt'); os.truncate('a.pt', 200); torch.load('a.pt')",
    "checkpoint-mismatch": "nn.Linear(2, 2).load_state_dict(nn.Linear(2, 3).state_dict())",
    "weights-only": "torch.save(nn.ReLU(), 'a.pt'); torch.load('a.pt')",
    "save-settings": """
        import safetensors.torch; tied = torch.ones(2)
        safetensors.torch.save({'a': tied, 'b': tied})""",
    "rendezvous": """
        with socket.create_server(('127.0.0.1', 0)) as taken:
            socket.create_server(taken.getsockname())""",
    "open-files": "set_open_files(0); open(os.devnull)",
}
# What needs a GPU, a scheduler, the Hub or another user, as (family, exception or line).
WRITTEN = [
    (
        "collective-mismatch",
        "  what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 288 vs 4.",
    ),
    ("permission", "PermissionError: [Errno 13] Permission denied: '/cache/hub/.locks/a.lock'"),
    ("hub-access", "OSError: You are trying to access a gated repo."),
    ("hub-access", "OSError: We couldn't connect to 'https://hub' to load the files"),
    ("unknown-architecture", "ValueError: Transformers does not recognize this architecture."),
    ("gpu-architecture", "RuntimeError: CUDA error: no kernel image is available for execution"),
    ("compiler", "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required"),
    ("gpu-oom", "jaxlib.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to"),
    ("cuda-library", "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling it"),
    ("host-oom-kill", "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch."),
    ("killed", "srun: error: node3: task 5: Killed"),
    ("shared-memory", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error."),
    (
        "shared-memory",
        "RuntimeError: unable to write to file </torch_1_2>: No space left on device",
    ),
    ("worker-killed", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."),
    (
        "collective-timeout",
        "[rank1]:[E101 01:02:03.4 a.cpp:1] Watchdog caught collective operation timeout",
    ),
    (
        "nccl-setup",
        "torch.distributed.DistBackendError: NCCL error in: a.cpp:1, unhandled system error",
    ),
    ("gpu-assignment", "RuntimeError: CUDA error: invalid device ordinal"),
    ("ddp-parameters", "RuntimeError: Expected to have finished reduction in the prior iteration"),
    ("illegal-access", "RuntimeError: CUDA error: an illegal memory access was encountered"),
    ("hardware-fault", "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus."),
    ("crash", "*** SIGFPE (@0x7f01) received by PID 7 (TID 0x7f02) from PID 8; stack trace: ***"),
    ("shared-memory", "[ERROR] [launch.py:9:sigkill_handler] ['a.py'] exits with return code = -7"),
    ("native-error", "2026-01-01 10:00:00.5: F xla/tuner.cc:10] Non-OK-status: compile()"),
    ("native-error", "(pid=7, ip=10.0.0.1) F0101 10:00:00.5 7 store.cc:14] Lost the store"),
    ("scheduler", "srun: error: Unable to create step for job 7: More processors requested"),
    ("crash", "run.sh: line 3: 77 Segmentation fault      (core dumped) python train.py"),
    (
        "scheduler",
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***",
    ),
]
STEPS = "".join(f"step {step} loss {3 / step:.3f}\n" for step in range(1, 31))


def real_log(source):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def set_open_files(count):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))

    code = compile(SETUP + textwrap.dedent(source).strip(), "train.py", "exec")
    with pytest.raises(Exception) as caught:  # noqa: PT011, PT012
        try:
            exec(code, {"set_open_files": set_open_files})
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    return "".join(traceback.format_exception(caught.type, caught.value, caught.tb.tb_next))


@pytest.mark.parametrize("family", REAL)
def test_a_real_error_is_named_unless_the_job_survived_it(diagnose, family):
    import torch

    if family == "driver-mismatch" and torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    error = real_log(REAL[family])
    exit_code, result = diagnose(STEPS + error)
    assert (exit_code, result["data"]["family"], result["data"]["step"]) == (1, family, 30), error
    assert result["data"]["location"].startswith("train.py:")
    assert diagnose(STEPS + error + "step 31 loss 0.1\n")[0] == 0


@pytest.mark.parametrize(("family", "line"), WRITTEN)
def test_a_written_error_is_named(diagnose, family, line):
    exit_code, result = diagnose(f"{STEPS}{line}\n")
    assert (exit_code, result["data"]["family"]) == (1, family)


def test_every_family_is_staged():
    staged = {*REAL, *(family for family, _ in WRITTEN), "peer-died"}
    assert {known.family for known in KNOWN_ERRORS} == staged


def test_an_error_outside_the_table_matches_nothing():
    assert match_error("RuntimeError: the curriculum has no stage 7") is None


OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {} GiB. GPU 0 has a total "
    "capacity of 80.00 GiB of which 0.50 GiB is free. Including non-PyTorch memory, this process "
    "has {} GiB memory in use. Of the allocated memory 9.00 GiB is allocated by PyTorch, and {} "
    "GiB is reserved by PyTorch but unallocated."
)


@pytest.mark.parametrize(
    ("sizes", "function", "advice"),
    [
        ((2, 79.5, 0.3), "forward", "batch size"),
        ((2, 79.5, 20), "forward", "expandable_segments"),
        ((2, 10, 0.3), "forward", "nvidia-smi"),
        ((400, 79.5, 0.3), "forward", "shape"),
        ((2, 79.5, 0.3), "evaluate", "no_grad"),
        ((2, 79.5, 0.3), "_init_group", "optimizer"),
    ],
)
def test_the_fix_of_a_gpu_oom_follows_its_numbers_and_stack(diagnose, sizes, function, advice):
    log = f'Traceback (most recent call last):\n  File "train.py", line 9, in {function}\n'
    assert advice in diagnose(log + OOM.format(*sizes))[1]["fix"]
