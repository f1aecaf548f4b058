"""The table of errors that end training jobs, with the cause and the fix of each.

`diagnose`, the post-mortem of `watch` and the rehearsal all explain errors from this one table.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

Role = Literal["root", "symptom", "consequence"]


@dataclass(frozen=True)
class KnownError:
    """One wording of a family of errors.

    A `root` is a cause in itself. A `symptom` is the cause only if nothing better is found near it,
    and a `consequence` says that something went wrong in another process.
    """

    family: str
    pattern: str
    cause: str
    fix: str
    role: Role = "root"


# The first row that matches wins, so particular wordings stand before the general ones that wrap or
# contain them. Patterns are case-sensitive, and match within one line.
KNOWN_ERRORS = (
    # Hardware, and asynchronous device errors, which surface in whatever runs next
    KnownError(
        "hardware-fault",
        r"[Uu]ncorrectable (?:ECC|NVLink)|fallen off the bus|GPU is lost"
        r"|Xid \(PCI:[^)]*\): (?:48|6[34]|7[49]|9[45]|119|120)\b|hardware stack error"
        r"|Invalid access of peer GPU memory over nvlink",
        "A GPU or its link has a hardware fault.",
        "exclude this node, report it to the administrator, and resume from the last checkpoint",
    ),
    KnownError(
        "label-out-of-range",
        r"(?:t|cur_target) >= 0 && (?:t|cur_target) < n_classes|Target -?\d+ is out of bounds"
        r"|Class values must be (?:smaller than num_classes|non-negative)",
        "A label lies outside the model's classes.",
        "make labels run from 0 to the number of outputs - 1, with -100 for those to ignore",
    ),
    KnownError(
        "label-out-of-range",
        r"(?:input|target)_val >= zero && (?:input|target)_val <= one"
        r"|all elements of (?:input|target) should be between 0 and 1",
        "Binary cross-entropy got a value outside 0 to 1: raw logits, or NaN from a diverged "
        "model.",
        "use BCEWithLogitsLoss on the logits, and check that they are finite",
    ),
    KnownError(
        "index-out-of-range",
        r"srcIndex < srcSelectDimSize|gather kernel index out of bounds|index out of range in self"
        r"|Assertion `.{0,200}index out of bounds",
        "An index lies beyond its table: usually a token id past the embedding, or a sequence "
        "longer than the model's positions.",
        "call model.resize_token_embeddings(len(tokenizer)), or truncate to the model's length",
    ),
    KnownError(
        "nan-loss",
        r"[Ll]oss scale (?:is )?already at minimum|[Mm]inimum loss scale reached"
        r"|(?i:\b(?:nan|non-?finite) (?:\w+ ){0,5}(?:loss|grad))"
        r"|(?i:(?:loss|gradients?|norm)\b[^.:=]{0,40} (?:is|became|are) (?:nan|inf|non-?finite)\b)"
        r"|returned nan values in its"
        r"|probability tensor contains either `inf`, `nan`|Unexpected result (?:nan|inf)"
        r"|invalid value \(nan\) encountered",
        "The loss or its gradients became NaN or infinite.",
        "resume from a checkpoint before it with a lower learning rate, or with bf16 in place of "
        "fp16; `trainworthy watch` names the tensor where it begins",
    ),
    # Memory and storage
    KnownError(
        "shared-memory",
        r"out of shared memory|insufficient shared memory \(shm\)|unable to allocate shared memory"
        r"|unable to write to file </torch_|killed by signal: Bus error"
        r"|Error while creating shared memory segment|failed to extend /dev/shm",
        "/dev/shm is too small for what the job's processes pass through it.",
        "start the container with --shm-size=8g or --ipc=host, or use fewer DataLoader workers",
    ),
    KnownError(
        "gpu-oom",
        r"(?:CUDA|HIP|XPU|MPS backend) out of memory|CUDA error: out of memory"
        r"|CUDA_ERROR_OUT_OF_MEMORY|Cuda failure (?:2 )?'out of memory'|\[CUDA\]: out of memory"
        r"|RESOURCE_EXHAUSTED: (?:Out of memory|.{0,80}(?:[Aa]llocat|out of memory))"
        r"|OOM when allocating tensor|cudaErrorMemoryAllocation",
        "The GPU ran out of memory (OOM).",
        "lower the batch size and raise gradient accumulation, or turn on gradient checkpointing; "
        "`trainworthy fit` finds the largest batch",
    ),
    KnownError(
        "host-oom-kill",
        r"Detected \d+ oom[-_]kill|[Oo]ut of memory: Kill(?:ed)? process|OOMKilled"
        r"|Exceeded (?:job|step) memory limit|task \d+: Out Of Memory|\bOUT_OF_MEMORY\b"
        r"|TERM_MEMLIMIT|killed due to (?:the node running low on memory|memory pressure)",
        "The job was killed for using more RAM than the machine or its cgroup allows (OOM kill).",
        "ask for more RAM (Slurm: --mem), or use fewer DataLoader workers and load the model once "
        "per node",
    ),
    KnownError(
        "host-allocation",
        r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|\b(?:_Array)?MemoryError\b"
        r"|std::bad_alloc|Cannot allocate memory|memory allocation of \d+ bytes failed",
        "An allocation of RAM failed. If its size is absurd, a shape is wrong.",
        "check the size that was asked for; load less at once, or ask for more RAM",
    ),
    KnownError(
        "open-files",
        r"Too many open files|received 0 items of ancdata",
        "The job reached its limit of open files. Each tensor kept from a DataLoader worker holds "
        "one.",
        "run `ulimit -n 65536` before the job, and clone() the tensors that you keep from batches",
    ),
    KnownError(
        "disk-full",
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"
        r"|unexpected pos \d+ vs \d+|Not enough disk space|File too large|kind: StorageFull",
        "A write failed: the disk, a quota or the inodes ran out.",
        "free space or keep fewer checkpoints, and delete the one that was cut off before resuming",
    ),
    # Environment
    KnownError(
        "binary-mismatch",
        r"undefined symbol: |cannot open shared object file"
        r"|(?:GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found|operator torchvision::nms does not exist"
        r"|numpy\.dtype size changed|DLL load failed|Symbol not found: "
        r"|cuDNN version incompatibility",
        "A compiled extension was built for another version of torch, CUDA, NumPy or the C "
        "library.",
        "reinstall the package that holds that library, in a build for this torch and CUDA",
    ),
    KnownError(
        "unknown-architecture",
        r"does not recognize this architecture|Tokenizer class \w+ does not exist"
        r"|data did not match any variant of untagged enum|`rope_scaling` must be a dictionary",
        "The installed transformers is older than the model.",
        "pip install --upgrade transformers",
    ),
    KnownError(
        "driver-mismatch",
        r"driver on your system is too old|Found no NVIDIA driver|not compiled with CUDA enabled"
        r"|driver version is insufficient|No CUDA GPUs are available"
        r"|Driver/library version mismatch|unsupported display driver"
        r"|forward compatibility was attempted|system not yet initialized"
        r"|no CUDA-capable device is detected|only supported with GPUs, no GPUs found"
        r"|compiled with an unsupported toolchain|Unable to initialize backend '(?:cuda|gpu)'",
        "The framework cannot use a GPU: its build, the driver and the container do not match.",
        "run `trainworthy --device cuda` on that machine, which names the part to change",
    ),
    KnownError(
        "gpu-architecture",
        r"no kernel image is available|only supports Ampere GPUs or newer"
        r"|Unsupported gpu architecture|CUDA error: invalid device function",
        "torch, or one of its extensions, was not built for this GPU's architecture.",
        "install a build that has this GPU's compute capability",
    ),
    KnownError(
        "compiler",
        r"Failed to find C compiler|No working C\+\+ compiler|Python\.h: No such file"
        r"|Ninja is required|CUDA_HOME (?:environment variable is not set|does not exist)"
        r"|Error building extension|cannot find -lcuda"
        r"|does not match the version torch was compiled",
        "Kernels are compiled at run time, and the toolchain is missing or does not match.",
        "install gcc, g++ and Python's headers (and a matching nvcc), or turn compilation off",
    ),
    KnownError(
        "compiler",
        r"out of resource: (?:shared memory|registers|threads|tensor memory)",
        "A Triton kernel needs more on-chip memory than this GPU has. This is not /dev/shm.",
        "use smaller block sizes or fewer stages, or run that part without torch.compile",
    ),
    KnownError(
        "permission",
        r"Permission denied|Read-only file system|PermissionError",
        "The job may not write or read a path, often an output folder or a shared cache.",
        "point the output folder or the cache (HF_HOME, TMPDIR) at a folder that you own",
    ),
    KnownError(
        "missing-file",
        r"Repo id must (?:be in the form|use alphanumeric)|Incorrect path_or_model_id",
        "A local model folder does not exist, so its path was taken for a Hub name.",
        "correct the path, or check that its volume is mounted",
    ),
    KnownError(
        "hub-access",
        r"gated (?:repo|dataset)|GatedRepoError|RepositoryNotFoundError"
        r"|is not a valid model identifier|40[13] (?:Client Error|Unauthorized|Forbidden)"
        r"|doesn't exist on the Hub",
        "The Hub refused a download: no token, no access, or a mistyped name.",
        "check the name, accept the terms on its page, and run `hf auth login`",
    ),
    KnownError(
        "hub-access",
        r"We couldn't connect to|429 (?:Client Error|Too Many Requests)|OfflineModeIsEnabled"
        r"|LocalEntryNotFoundError|Couldn't reach '"
        r"|HTTPSConnectionPool\(host='[\w.-]*(?:huggingface|hf)\.co",
        "A download from the Hub failed: no network, offline mode, or too many requests.",
        "download it first with `hf download`, then run with HF_HUB_OFFLINE=1",
    ),
    # Saving and resuming
    KnownError(
        "corrupt-checkpoint",
        r"PytorchStreamReader failed|Error while deserializing header|find a valid checkpoint at"
        r"|invalid load key|pickle data was truncated|unexpected EOF, expected \d+ more bytes"
        r"|No valid checkpoint found",
        "A checkpoint is cut off or incomplete, or is a Git LFS pointer.",
        "resume from the checkpoint before it, or download the file again",
    ),
    KnownError(
        "checkpoint-mismatch",
        r"size mismatch for |(?:Missing|Unexpected) key(?:\(s\))? in (?:checkpoint )?state_dict"
        r"|in loading state_dict for"
        r"|loaded state dict (?:contains|has) a (?:different number of )?param"
        r"|ignore_mismatched_sizes",
        "The checkpoint does not match the model or optimizer that loads it.",
        "build the model as it was saved; save it unwrapped (no `module.` or `_orig_mod.` prefix)",
    ),
    KnownError(
        "weights-only",
        r"Weights only load failed",
        "The checkpoint holds Python objects, which torch.load refuses by default.",
        "allow those types with torch.serialization.add_safe_globals, or, for a file that you "
        "trust, pass weights_only=False",
    ),
    KnownError(
        "save-settings",
        r"`metric_for_best_model` training argument is set to|could not find the monitored key"
        r"|conditioned on metric .{1,80} which is not available",
        "The metric that picks the best checkpoint is never logged under that name.",
        "set the metric's name to one of those that the error lists",
    ),
    KnownError(
        "save-settings",
        r"Some tensors share memory|contained shared tensors",
        "The model has tied weights, which this way of saving refuses.",
        "save with safetensors.torch.save_model, or declare the tied weights",
    ),
    # Several ranks
    KnownError(
        "gpu-assignment",
        r"invalid device ordinal|Multiple Ranks are using the same GPU|Duplicate GPU detected"
        r"|device >= 0 && device < num_gpus",
        "There are more ranks than visible GPUs, or a rank did not choose its own.",
        "set --nproc-per-node to the number of GPUs, and call torch.cuda.set_device(local_rank)",
    ),
    KnownError(
        "ddp-parameters",
        r"Expected to have finished reduction",
        "Some parameters got no gradient in the step before, and DDP waits for them.",
        "freeze the unused parameters, or pass find_unused_parameters=True",
    ),
    KnownError(
        "ddp-parameters",
        r"marked as ready twice|mark a variable ready only once",
        "DDP got two gradients for one parameter, usually from reentrant gradient checkpointing.",
        "pass use_reentrant=False to gradient checkpointing",
    ),
    KnownError(
        "ddp-parameters",
        r"DDP expects same model|appears not to match (?:sizes|strides) of the same param",
        "The ranks built different models, or one rank died while building its own.",
        "build the same model on every rank",
        "symptom",
    ),
    KnownError(
        "rendezvous",
        r"server socket has failed to (?:listen|bind)|[Aa]ddress already in use|EADDRINUSE",
        "The rendezvous port is taken, often by an earlier run that is still alive.",
        "stop that run, or choose another port with --master-port",
    ),
    KnownError(
        "rendezvous",
        r"environment variable \w+ expected, but not set|Default process group has not been init",
        "The script expects a distributed launcher, and was not started by one.",
        "start it with torchrun, and call init_process_group before any collective",
    ),
    KnownError(
        "collective-mismatch",
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives on ranks",
        "The ranks ran different collectives, as when only one of them saves a sharded model.",
        "make every rank run the same collectives, outside any `if rank == 0`",
    ),
    # Code and data
    KnownError(
        "multiprocessing",
        r"Cannot re-initialize CUDA in forked subprocess|CUDA error: initialization error",
        "A forked process, such as a DataLoader worker, used CUDA.",
        "keep the dataset and collate function on the CPU, and move batches in the training loop",
    ),
    KnownError(
        "multiprocessing",
        r"[Cc]an(?:no|')t (?:pickle|get local object)|finished its bootstrapping phase",
        "Something that must be pickled, for a new process or a checkpoint, cannot be.",
        "define it at the top level of a module, and start the job under "
        "`if __name__ == '__main__':`",
    ),
    KnownError(
        "collation",
        r"stack expects each tensor to be equal size|Unable to create tensor, you should"
        r"|each element in list of batch should be of equal size|storage that is not resizable"
        r"|default_collate: batch must contain|expected sequence of length \d+ at dim",
        "The samples of a batch differ in length or type, so they cannot be stacked.",
        "pad or resize them in a collate function, and drop columns that are not tensors",
    ),
    KnownError(
        "collation",
        r"does not have a padding token|no padding token is defined",
        "Batches need padding, and no padding token is set.",
        "set tokenizer.pad_token and model.config.pad_token_id",
    ),
    KnownError(
        "collation",
        r"chat_template is not set",
        "The rows are conversations, and the tokenizer has no chat template.",
        "set tokenizer.chat_template, or use the instruct model's tokenizer",
    ),
    KnownError(
        "shape-mismatch",
        r"Expected more than 1 value per channel",
        "BatchNorm got a batch of one sample, usually the last of the epoch.",
        "pass drop_last=True to the training DataLoader",
    ),
    KnownError(
        "shape-mismatch",
        r"shapes cannot be multiplied|must match the (?:size of tensor|existing size)"
        r"|is invalid for input of size|Sizes of tensors must match|to match target batch_size"
        r"|to have \d+ channels, but got|must be the same as input size|[Ii]ncompatible shapes"
        r"|could not be broadcast|doesn't match the broadcast shape",
        "Two tensors' shapes do not fit together.",
        "print the shapes at that line; if it comes late, look at the last or the longest batch",
    ),
    KnownError(
        "device-or-dtype",
        r"Expected all tensors to be on the same device|Cannot copy out of meta tensor"
        r"|can't convert \w+:\d+ device type tensor"
        r"|should be (?:either on cpu or )?on the same device",
        "A tensor is on another device than the rest, or its weights were never loaded.",
        "move it with .to(device); register tensors that a module keeps as buffers",
    ),
    KnownError(
        "device-or-dtype",
        r"(?:must|to) have the same dtype|expected scalar type \w+ but found"
        r"|type \([\w.:]+\) should be the same|Found dtype \w+ but expected"
        r"|not implemented for '(?:Half|BFloat16|Int|Long|Float)'|unsupported ScalarType"
        r"|only support fp16 and bf16",
        "A tensor has another dtype or device than the operation needs.",
        "cast it with .to(), or run this part under the same autocast as the training step",
    ),
    KnownError(
        "no-gradient",
        r"does not require grad and does not have a grad_fn|optimizer got an empty parameter list",
        "The loss depends on no trainable parameter: all are frozen, the loss is detached, or "
        "reentrant gradient checkpointing cut the graph.",
        "unfreeze the parameters; with LoRA, pass use_reentrant=False to gradient checkpointing",
    ),
    KnownError(
        "autograd-graph",
        r"modified by an inplace operation|is being used in an in-place operation",
        "A tensor that the backward pass needs was changed in place.",
        "write `x = x + y` for `x += y`; torch.autograd.set_detect_anomaly(True) names the line",
    ),
    KnownError(
        "autograd-graph",
        r"backward through the graph a second time",
        "A tensor from an earlier step is still part of the graph.",
        "detach() whatever is carried from step to step; retain_graph=True would leak memory",
    ),
    KnownError(
        "autograd-graph",
        r"Recomputed values for the following tensors|different number of tensors was saved",
        "Under gradient checkpointing, the second forward pass differed from the first.",
        "set use_cache=False, and keep state and random branches out of checkpointed blocks",
    ),
    KnownError(
        "grad-scaler",
        r"Attempting to unscale FP16 gradients",
        "The trainable weights are fp16, and mixed precision needs them in fp32.",
        "load the trainable weights in float32, or train in bf16",
    ),
    KnownError(
        "grad-scaler",
        r"No inf checks were recorded",
        "None of the optimizer's parameters got a gradient.",
        "create the optimizer after the model is final, from its trainable parameters",
    ),
    KnownError(
        "bad-argument",
        r"error: (?:unrecognized arguments|the following arguments are required|argument [-\w]"
        r"|ambiguous option)|not used by the HfArgumentParser|Could not override '"
        r"|No such option:? |Some keys are not used by",
        "The command line does not match the script's options.",
        "correct the option that is named; look for a space after a line's trailing backslash",
    ),
    KnownError(
        "missing-module",
        r"No module named |cannot import name |PackageNotFoundError|command not found"
        r"|ImportError: .{0,200}(?:requires|install)",
        "A package or program is missing from the job's environment, or has another version.",
        "activate the right environment, or install the version that the code was written for",
    ),
    KnownError(
        "missing-file",
        r"No such file or directory|FileNotFoundError|Parent directory .{1,300} does not exist"
        r"|does not appear to have a file named|no file named \S+.{0,200} found in directory",
        "A path does not exist: the wrong working directory, a missing mount, or an output folder "
        "that was never made.",
        "correct the path, or create its folder before the job writes there",
    ),
    KnownError(
        "bad-record",
        r"An error occurred while generating the dataset|UnidentifiedImageError"
        r"|image file is truncated|JSON parse error|Couldn't cast array of type"
        r"|broken data stream when reading",
        "A record of the data cannot be read.",
        "find it with `trainworthy --data PATH`, then repair or remove it",
    ),
    KnownError(
        "scheduler",
        r"DUE TO TIME LIMIT|TERM_RUNLIMIT|job killed: walltime|DeadlineExceeded",
        "The job reached its time limit. If progress had stopped long before, it was hanging.",
        "ask for more time, or save on a signal (#SBATCH --signal=USR1@300) and resume",
    ),
    KnownError(
        "scheduler",
        r"DUE TO (?:PREEMPTION|NODE FAILURE|JOB REQUEUE)|TERM_PREEMPT",
        "The scheduler took the job's nodes away. The job itself was not at fault.",
        "resume from the last checkpoint; #SBATCH --requeue does so by itself",
    ),
    KnownError(
        "scheduler",
        r"srun: error: (?:Task launch for|Unable to (?:create step|allocate resources|confirm))"
        r"|sbatch: error: |srun: error: Node failure on|pyxis: .{0,80}failed",
        "Slurm could not start the job's tasks, or lost their node.",
        "check the request against the partition's limits; if it is right, tell the administrator",
    ),
    # What is true, but often has a better explanation nearby
    KnownError(
        "cuda-library",
        r"CUBLAS_STATUS_\w+|CUDNN_STATUS_\w+|CUSOLVER_STATUS_\w+"
        r"|unable to find an engine to execute|Unable to find a valid cuDNN algorithm"
        r"|DNN library initialization failed",
        "cuBLAS or cuDNN failed: usually no GPU memory was left outside torch's pool, or an "
        "earlier kernel had failed.",
        "lower the batch size; if that does not help, run once with CUDA_LAUNCH_BLOCKING=1",
        "symptom",
    ),
    KnownError(
        "index-out-of-range",
        r"device-side assert triggered|thread: \[[\d, ]+\].{0,20} Assertion `",
        "A kernel's assertion failed, usually on a token id, position or label that is out of "
        "range.",
        "run that batch on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to get the true line",
        "symptom",
    ),
    KnownError(
        "illegal-access",
        r"illegal memory access|an illegal instruction was|misaligned address"
        r"|unspecified launch failure|CUDA_ERROR_ILLEGAL_ADDRESS",
        "A kernel touched memory that it does not own. At the same step each time it is the code; "
        "on the same node each time, the hardware.",
        "run again with CUDA_LAUNCH_BLOCKING=1 to get the true line, on another node if you can",
        "symptom",
    ),
    KnownError(
        "worker-killed",
        r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
        "A DataLoader worker was killed with SIGKILL, nearly always for lack of RAM.",
        "lower num_workers or prefetch_factor, or ask for more RAM",
        "symptom",
    ),
    KnownError(
        "worker-killed",
        r"DataLoader worker \(pid \d+\) is killed by signal: Terminated",
        "A DataLoader worker was stopped from outside, as happens when a job is torn down.",
        "look for what ended the job: the scheduler, or another rank",
        "consequence",
    ),
    KnownError(
        "worker-killed",
        r"DataLoader worker \(pid.{1,200}\) (?:is killed by signal|exited unexpectedly)"
        r"|subprocesses has abruptly died",
        "A data loading worker died: out of RAM, or a crash in a decoder.",
        "run once with num_workers=0 to see the error itself",
        "symptom",
    ),
    KnownError(  # before the signals, which Ray lists as guesses
        "peer-died",
        r"actor died unexpectedly|worker died (?:or was killed|unexpectedly)|Worker exit type: "
        r"|BrokenProcessPool|EngineDeadError|Engine core initialization failed"
        r"|DUE TO TASK FAILURE|Pin memory thread exited|backend process has shutdown",
        "Another process or thread of the job died, and this is only the news of it.",
        "look for its own error or log, and for an OOM kill with `dmesg -T | grep -i oom`",
        "consequence",
    ),
    KnownError(
        "shared-memory",
        r"Bus error|\bSIGBUS\b|(?:exitcode *:|return code =) -7\b",
        "A process got a bus error: usually /dev/shm is full, or else a mapped file was cut short.",
        "start the container with --shm-size=8g or --ipc=host",
        "symptom",
    ),
    KnownError(
        "crash",
        r"Segmentation fault|\bSIGSEGV\b|Illegal instruction|\bSIGILL\b"
        r"|(?:exitcode *:|return code =) -(?:4|8|11)\b|Floating point exception|\bSIGFPE\b"
        r"|double free or corruption|free\(\): invalid",
        "A process crashed in compiled code.",
        "run again with PYTHONFAULTHANDLER=1 to see the line, and check that library's build",
        "symptom",
    ),
    KnownError(
        "killed",
        r"(?:^|\]|\d )Killed\b(?! by)|task \d+: Killed|exitcode *: -9\b|return code = -9\b"
        r"|Signal 9 \(SIGKILL\)|with signal SIGKILL|Signals\.SIGKILL|signal 9 \(Killed\)"
        r"|[Ee]xit(?:ed with)?(?: exit)? ?(?:[Cc]ode|status):? 137\b",
        "A process was killed with SIGKILL. That is nearly always the kernel's answer to running "
        "out of RAM (OOM), though nothing here confirms it.",
        "confirm it with `dmesg -T | grep -i oom` or `sacct -j JOB`, then ask for more RAM, or "
        "use fewer DataLoader workers",
        "symptom",
    ),
    KnownError(
        "collective-timeout",
        r"Watchdog caught collective operation timeout|watchdog got stuck"
        r"|[Ll]ast enqueued \w* ?work|Timed out waiting \d+ms for (?:send|recv) operation"
        r"|failed to pass monitoredBarrier|Exception raised from checkTimeout",
        "A collective timed out: another rank had died, taken another branch, run out of data or "
        "was saving alone. The rank that prints this is usually one that waited.",
        "make every rank run the same collectives; `trainworthy watch` names the odd rank's line",
        "symptom",
    ),
    KnownError(
        "rendezvous",
        r"client socket has (?:timed out|failed to connect)|\d+/\d+ clients joined"
        r"|RendezvousTimeoutError|Timed out initializing process group|connectFullMesh failed"
        r"|Socket Timeout|wait timeout after \d+ms|Unable to find (?:address for|interface)",
        "Not all ranks met: a wrong address, interface or node count, or a node that died at its "
        "start.",
        "check MASTER_ADDR, the port and --nnodes on every node with `trainworthy --cluster`",
        "symptom",
    ),
    KnownError(
        "peer-died",
        r"Connection (?:closed|reset) by (?:remote )?peer"
        r"|remote process exited or there was a network|ncclRemoteError"
        r"|NCCL communicator was aborted|failed to recv, got 0 bytes|RendezvousConnectionError"
        r"|RendezvousClosedError|(?:sendBytes|recvValue) failed on|Dist\w+Error: Broken pipe",
        "Another rank went away, and this one lost its connection to it.",
        "find the rank that stopped first: pass the logs of all nodes to `trainworthy diagnose`",
        "consequence",
    ),
    KnownError(
        "nccl-setup",
        r"unhandled (?:system|cuda) error|nccl(?:System|Internal|UnhandledCuda)Error"
        r"|ncclInvalidUsage|no socket interface found|ibv_\w+ failed|NCCL [Ee]rror(?: in| \d+):",
        "NCCL failed in a system call: usually the wrong network interface, a small /dev/shm or a "
        "low memlock limit.",
        "run with NCCL_DEBUG=WARN and read its first warning, or run `trainworthy --cluster`",
        "symptom",
    ),
    KnownError(
        "scheduler",
        r"got signal: 1\b|Received (?:1|Signals\.SIGHUP) death signal",
        "The job's terminal was closed (SIGHUP). nohup does not protect torchrun from that.",
        "start the job in tmux, or with setsid",
    ),
    KnownError(
        "scheduler",
        r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT|got signal: \d+|Received \S+ death signal"
        r"|KeyboardInterrupt",
        "The job was stopped from outside, by a person or the scheduler.",
        "resume from the last checkpoint",
        "symptom",
    ),
    KnownError(
        "native-error",
        r"Assertion [`'].{1,300}['`] failed|Check failed: |OMP: Error #|LLVM ERROR|MKL FATAL ERROR"
        r"|^\s*what\(\): +\S|^F(?:\d{4} [\d:. ]+)? \S+:\d+\] |libgomp: .{0,40}failed"
        r"|Fatal Python error: (?!Aborted)|stack smashing detected",
        "A compiled library stopped the process with an error of its own.",
        "look up that message; a release of the library that matches the others often cures it",
        "symptom",
    ),
    # Ordinary exceptions, when nothing above says more
    KnownError(
        "bad-argument",
        r"got an unexpected keyword argument|missing \d+ required (?:positional|keyword-only) arg",
        "A call does not match the function: an argument is missing, misspelled or renamed.",
        "correct the call, or install the version of the library that the code was written for",
    ),
    KnownError(
        "data-ran-out",
        r"\bStopIteration\b",
        "The job asks for more batches than its data has.",
        "start the loader again when it ends, or take fewer steps",
    ),
    KnownError(
        "bad-record",
        r"in DataLoader worker process",
        "The dataset or the collate function raised an exception on a sample.",
        "correct that line, or the record; with num_workers=0 a debugger can show which it is",
    ),
    KnownError(
        "code-error",
        r"\b(?:Type|Key|Attribute|Name|UnboundLocal|Index|ZeroDivision|Syntax|Indentation)Error\b",
        "The code has a mistake, or was written for another version of a library.",
        "correct that line",
    ),
)


def match_error(text: str) -> KnownError | None:
    """Return the row that best explains an exception, or None.

    `text` is its "Type: message", together with any chained or inner exceptions.
    """
    return next((known for known in KNOWN_ERRORS if re.search(known.pattern, text)), None)


def of_family(family: str) -> KnownError:
    """Return a family's first row, for a failure that is known by other means than its words."""
    return next(known for known in KNOWN_ERRORS if known.family == family)
