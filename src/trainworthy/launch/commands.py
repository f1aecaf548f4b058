"""A command, peeled launcher by launcher down to its entry point."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from trainworthy.errors import UsageError
from trainworthy.launch import configs, documents, programs, slurm
from trainworthy.launch.dialects import AXOLOTL, LLAMA_FACTORY, TRANSFORMERS, TRL
from trainworthy.launch.flags import is_flag, launcher_flags
from trainworthy.launch.programs import SHELLS, program_name
from trainworthy.launch.reading import (
    COMMAND,
    NEEDS_SHELL,
    UNKNOWN,
    Reading,
    Setting,
    Settings,
    holds_secret,
    name_only,
)
from trainworthy.launch.scripts import Script
from trainworthy.launch.shell import ASSIGNMENT
from trainworthy.launch.table import Dialect, apply, count, count_or_auto, fewest

Words = Sequence[str]

_OLD_TORCHRUN = "torch.distributed.launch"  # unlike torchrun, it passes the rank as a flag
_MODULES = {  # `python -m` of these is a launcher
    "torch.distributed.run": ["torchrun"],
    _OLD_TORCHRUN: ["torchrun"],
    "accelerate.commands.launch": ["accelerate", "launch"],
    "accelerate.commands.accelerate_cli": ["accelerate"],
    "deepspeed.launcher.runner": ["deepspeed"],
    "llamafactory.cli": ["llamafactory-cli"],
    "axolotl.cli.main": ["axolotl"],
    "trainworthy": ["trainworthy"],
}
_TOOLS = ("pip", "venv", "ensurepip", "wandb", "tensorboard.main", "torch.utils.collect_env")
_WRAPPERS = (
    *("env", "nohup", "time", "exec", "command", "nice", "ionice", "timeout", "stdbuf", "setsid"),
    *("taskset", "numactl", "mpirun", "mpiexec", "uv", "poetry", "conda", "mamba", "micromamba"),
)
_CONTAINERS = ("docker", "podman", "singularity", "apptainer", "enroot", "ssh", "kubectl")
_TRL_COMMANDS = ("sft", "dpo", "grpo", "kto", "reward", "rloo", "distillation")
_SOURCE_SIGNS = {  # in a script that takes these settings from its arguments
    r"\b(from|import) llamafactory\b": LLAMA_FACTORY,
    r"\bTrlParser\b": TRL,
    r"(?s)\A(?=.*HfArgumentParser).*TrainingArguments": TRANSFORMERS,
}
_ENTRY_SWITCHES = ("module", "no_python")
_ACCELERATE_SWITCHES = (
    *("quiet", "cpu", "multi_gpu", "tpu", "use_deepspeed", "use_fsdp", "use_megatron_lm", "debug"),
    *("same_network", "enable_cpu_affinity", "downcast_bf16", "use_parallelism_config"),
    *("dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation"),
)
_DEEPSPEED_SWITCHES = (
    "no_local_rank",
    "no_ssh",
    "no_ssh_check",
    "force_multi",
    "save_pid",
    "quiet",
    "elastic_training",
    "bind_cores_to_rank",
)


def _ranks(value: object) -> int | None:
    return None if value in ("auto", "gpu", "cpu", "xpu") else count(value)


def _slots(value: object) -> int | None:
    """Of the first host in `a:0,1@b:0,1`."""
    slots = str(value).partition("@")[0].partition(":")[2]
    return len(slots.split(",")) if slots else None


TORCHRUN = Dialect(
    "torchrun",
    {"nproc_per_node": ("ranks", _ranks), "nnodes": ("nodes", fewest)},
    r"(rdzv|master|log|local|node)_.*|standalone|max_restarts|monitor_interval|start_method|role"
    r"|redirects|tee|module|no_python|run_path|use_env",
)
DEEPSPEED_LAUNCHER = Dialect(
    "deepspeed",
    {
        "include": ("ranks", _slots),
        **dict.fromkeys(("num_gpus", "num_accelerators"), ("ranks", count_or_auto)),
        "num_nodes": ("nodes", count_or_auto),
    },
    r"master_.*|node_rank|launcher.*|module|no_python|ssh_port|log_level|bind_core_list"
    r"|enable_each_rank_log|" + "|".join(_DEEPSPEED_SWITCHES),
)


def read_command(words: Words, source: str, reading: Reading) -> None:
    reading.count_piece(source)
    while words and (found := ASSIGNMENT.match(words[0])):
        reading.export(found[1], words[0][found.end() :], source)
        words = words[1:]
    if not words:
        return
    if "=" in os.path.basename(words[0]) or words[0].startswith("-"):
        # It is no program, and it may hold a secret.
        if source == COMMAND:
            raise UsageError(f"the command: expected a program, not {name_only(words[0])}")
        return
    origin = Setting(words[0], source, os.path.basename(words[0]))
    name = program_name(words[0])
    if UNKNOWN in name:
        if words[1:] and words[1].endswith(".py"):
            reading.doubt(origin._replace(key="the interpreter"), NEEDS_SHELL)
            _read_entry({}, words[1:], source, reading)
        return
    path = None if UNKNOWN in words[0] else programs.find_program(words[0], reading)
    if name in _READERS or name in _WRAPPERS or name in SHELLS:
        if path is None and source == COMMAND and name not in (*_TRAINERS, "time", "exec"):
            reading.missing.append((source, "program", words[0]))
        if name == "python" or name in _PYTHON_PROGRAMS:
            _learn_interpreter(origin, path, reading)
        reader = _READERS.get(name) or (_read_shell if name in SHELLS else _read_wrapper)
        reader(origin._replace(value=path), words[1:], reading)
    else:
        _read_other(origin, path, words[1:], reading)


def read_script(
    text: str, source: str, reading: Reading, arguments: Words | None, has_lines: bool = True
) -> bool:
    """Returns whether it starts any Python program."""
    return Script(reading, arguments, read_command, _is_launch).read(text, source, has_lines)


def _is_launch(words: Words) -> bool:
    words = [word for word in words if not ASSIGNMENT.match(word)]
    is_unknown = bool(words[1:]) and UNKNOWN in words[0] and words[1].endswith(".py")
    return is_unknown or (bool(words) and _is_program(words[0]))


def _is_program(word: str) -> bool:
    name = program_name(word)
    is_known = name in _READERS or name in (*_WRAPPERS, *SHELLS, *_CONTAINERS)
    return is_known or name.endswith((".py", ".sh", ".sbatch", ".slurm"))


def _is_entry(word: str) -> bool:
    return word.endswith(".py")


def _learn_interpreter(origin: Setting, path: str | None, reading: Reading) -> None:
    if reading.get("unknown_path") and not os.path.dirname(origin.value):
        return  # what PATH finds here is not what the job will get
    if path and program_name(path) != "python":
        named = programs.interpreter_of(path) or ""
        if program_name(named) != "python":  # a shim, with that of Python beside it
            named = os.path.join(os.path.dirname(path), "python")
        path = programs.find_program(named, reading)
    if path:
        reading.learn("python", os.path.abspath(path), origin)
    elif not reading.missing:
        reading.doubt(origin, "its interpreter is not found here, so the default one is checked")


def _read_python(origin: Setting, words: Words, reading: Reading) -> None:
    rest = list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if found := re.fullmatch(r"-[bBdEiIOPqRsSuvx]*([cmWX])(.*)", word, re.DOTALL):
            value = found[2] or (rest.pop(0) if rest else "")
            if found[1] == "m":
                _read_module(origin._replace(value=value, key="-m"), rest, reading)
                return
            word = "-" if found[1] == "c" else word
        elif holds_secret(word):
            rest = rest[1:]
        if word == "-":
            reading.doubt(origin, "code that is not in a file is not read")
            return
    _read_entry({}, rest, origin.source, reading)


def _read_module(module: Setting, words: Words, reading: Reading) -> None:
    if launcher := _MODULES.get(module.value):
        name = module.value if module.value == _OLD_TORCHRUN else launcher[0]
        origin = Setting(None, module.source, name)
        _READERS[launcher[0]](origin, [*launcher[1:], *words], reading)
    elif module.value not in _TOOLS:
        _read_entry({"module": module}, [module.value, *words], module.source, reading)


def _read_entry(flags: Settings, words: Words, source: str, reading: Reading) -> None:
    """What a Python launcher starts: a script, a module or, if its flags say so, any program."""
    if not words or not words[0]:
        return
    if "no_python" in flags:
        read_command(words, source, reading)
        return
    entry, dialect = Setting(words[0], source, "the entry point"), None
    declared: list[str] = []
    reading.learn("starts_python", True, entry)
    if entry.needs_shell:
        reading.doubt(entry, NEEDS_SHELL)
        reading.learn("unknown_script", True, entry)
    elif "module" in flags:
        reading.learn("module", entry.value, entry._replace(key="-m"))
        packages = {"axolotl": AXOLOTL, "llamafactory": LLAMA_FACTORY, "trl": TRL}
        dialect = packages.get(entry.value.partition(".")[0])
    elif path := reading.find_file(entry, "script"):
        reading.learn("script", path, entry._replace(key=""))
        code = programs.head_of(path, documents.MOST_BYTES)
        dialect = next((each for s, each in _SOURCE_SIGNS.items() if re.search(s, code)), None)
        if "Parser(" in code:
            added = [f"{flags['local_rank'].value}=0"] if "local_rank" in flags else []
            declared = _read_declarations(entry._replace(value=path), [*added, *words[1:]], reading)
    configs.read_arguments(words[1:], source, reading, dialect, declared)


def _read_declarations(script: Setting, arguments: Words, reading: Reading) -> list[str]:
    """The flags that a script declares. If they are all it takes, its arguments can be tried."""
    from trainworthy.facts.declarations import read_declarations

    if not (declared := read_declarations(script.value)):
        return []
    if declared.refuses_others:
        reading.learn("parser", declared.parser, script)
        reading.learn("arguments", arguments, script)
    return [name for flag in declared.flags for name in flag.names]


def _torchrun_flags(words: Words, source: str, reading: Reading) -> tuple[Settings, list[str]]:
    switches = (*_ENTRY_SWITCHES, "standalone", "run_path", "use_env", "virtual_local_rank")
    short = {"m": "module", "r": "redirects", "t": "tee"}
    flags, rest = launcher_flags(words, source, switches, short, _is_entry)
    for name in TORCHRUN.keys:  # argparse takes any unambiguous start, and torchrun PET_NAME too
        for start in [each for each in flags if len(each) > 2 and name.startswith(each)]:
            flags[name] = flags.pop(start)
        if value := reading.environment.get(variable := f"PET_{name.upper()}"):
            flags.setdefault(name, Setting(value, source, variable))
    if not any(name.startswith(("rdzv", "standalone")) for name in flags):
        _learn_port(flags, reading)
    apply(TORCHRUN, flags, reading)
    if (ranks := flags.get("nproc_per_node")) and ranks.value in ("gpu", "auto"):
        reading.learn("takes_all_gpus", True, ranks)
        if ranks.value == "gpu":
            reading.learn("device", "cuda", ranks)
    return flags, rest


def _learn_port(flags: Settings, reading: Reading) -> None:
    """Only the first node listens."""
    port, node = flags.get("master_port"), flags.get("node_rank")
    is_first = node is None or node.value == "0"
    if port and is_first and re.fullmatch(r"[1-9][0-9]{0,4}", str(port.value)):
        reading.learn("master_port", int(port.value), flags.pop("master_port"))


def _read_torchrun(origin: Setting, words: Words, reading: Reading) -> None:
    reading.facts.pop("tasks", None)  # each of Slurm's tasks is then a launcher, and no rank
    reading.learn("framework", ["torch"], origin)
    flags, rest = _torchrun_flags(words, origin.source, reading)
    if origin.key == _OLD_TORCHRUN and not flags.keys() & {"use_env", UNKNOWN}:
        flags["local_rank"] = origin._replace(value="--local-rank")
    _read_entry(flags, rest, origin.source, reading)


def _accelerate_flags(words: Words, source: str, reading: Reading) -> tuple[Settings, list[str]]:
    switches = (*_ENTRY_SWITCHES, *_ACCELERATE_SWITCHES)
    short = {"m": "module", "q": "quiet", "t": "tee"}
    flags, rest = launcher_flags(words, source, switches, short, _is_entry)
    configs.read_accelerate(dict(flags), reading)
    return flags, rest


def _read_accelerate(origin: Setting, words: Words, reading: Reading) -> None:
    if origin.key != "accelerate-launch":
        if list(words[:1]) != ["launch"]:
            reading.doubt(origin, "only `accelerate launch` is read")
            return
        words = words[1:]
    _takes_all_gpus(origin, reading)
    _read_entry(*_accelerate_flags(words, origin.source, reading), origin.source, reading)


def _read_deepspeed(origin: Setting, words: Words, reading: Reading) -> None:
    switches = (*_ENTRY_SWITCHES, *_DEEPSPEED_SWITCHES)
    short = {"H": "hostfile", "i": "include", "e": "exclude", "q": "quiet"}
    flags, rest = launcher_flags(words, origin.source, switches, short, _is_entry)
    _takes_all_gpus(origin, reading)
    reading.learn("needs_gpus", True, origin)
    if (hosts := flags.get("include")) and not hosts.needs_shell:
        if slots := re.fullmatch(r"localhost:([\d,]+)", str(hosts.value)):
            reading.export("CUDA_VISIBLE_DEVICES", slots[1], hosts.source)
        elif "@" in str(hosts.value):
            reading.learn("nodes", hosts.value.count("@") + 1, hosts)
    elif hosts := flags.pop("hostfile", None):
        _read_hostfile(hosts, reading)
    _learn_port(flags, reading)
    apply(DEEPSPEED_LAUNCHER, flags, reading)
    if not flags.keys() & {"no_local_rank", UNKNOWN}:
        flags["local_rank"] = origin._replace(value="--local_rank")
    _read_entry(flags, rest, origin.source, reading)


def _read_hostfile(named: Setting, reading: Reading) -> None:
    """Without one, DeepSpeed goes on with this machine alone."""
    if named.needs_shell or not os.path.isfile(path := reading.path(str(named.value))):
        reading.doubt(named, "no such file is found here")
    elif slots := re.findall(r"(?m)^[^#\s]+[ \t]+slots=([1-9]\d{0,3})", documents.text_of(path)):
        reading.learn("nodes", len(slots), Setting(None, path))
        reading.learn("ranks", int(slots[0]), Setting(None, path, "slots"))


def _takes_all_gpus(origin: Setting, reading: Reading) -> None:
    """For a launcher that starts a rank on each GPU, unless it is told a number."""
    reading.facts.pop("tasks", None)
    reading.learn("takes_all_gpus", True, origin)
    reading.learn("framework", ["torch"], origin)


def _read_trainer(origin: Setting, words: Words, reading: Reading) -> None:
    dialect, commands, module = _TRAINERS[program_name(origin.key)]
    if not words or words[0] not in commands:
        reading.doubt(origin, f"only its {', '.join(commands)} is read")
        return
    module, arguments = module.format(words[0]), list(words[1:])
    package = module.partition(".")[0]
    if origin.value is None or f"from {package}" in programs.head_of(origin.value):
        reading.learn("module", module, origin)
    reading.learn("starts_python", True, origin)
    _takes_all_gpus(origin, reading)
    if dialect is AXOLOTL and "--" in arguments:  # what follows is for its launcher
        at = arguments.index("--")
        is_torchrun = any(word.endswith("torchrun") for word in arguments[:at])
        read_flags = _torchrun_flags if is_torchrun else _accelerate_flags
        read_flags(arguments[at + 1 :], origin.source, reading)
        arguments = arguments[:at]
    if dialect is LLAMA_FACTORY:
        given = {name: reading.variables.get(name.upper()) for name in TORCHRUN.keys}
        apply(TORCHRUN, {name: each for name, each in given.items() if each}, reading)
    configs.read_arguments(arguments, origin.source, reading, dialect)
    if dialect is TRL and words[0] != "sft":  # each of the others has lengths of its own
        reading.assumed.pop("seq_len", None)


def _read_slurm(origin: Setting, words: Words, reading: Reading) -> None:
    flags, rest = slurm.read_flags(words, origin.source, reading, _is_program)
    if origin.source == COMMAND and "SLURM_JOB_ID" not in os.environ:
        reading.learn("is_elsewhere", True, origin)
        reading.doubt(origin, "it starts the job on other nodes, and the checks see this one")
    if origin.key != "sbatch":
        slurm.allocate(flags, reading)
        if tasks := reading.facts.get("all_tasks") or reading.facts.get("node_tasks"):
            reading.learn("tasks", slurm.tasks_per_node(reading), tasks)
        read_command(rest, origin.source, reading)
        return
    reading.learn("sbatch_flags", flags, origin)  # they beat the script's own
    if wrapped := flags.get("wrap"):
        read_script(str(wrapped.value), origin.source, reading, [], has_lines=False)
    else:
        _read_script_file(origin, rest, reading)


def _read_shell(origin: Setting, words: Words, reading: Reading) -> None:
    rest, has_code = list(words), False
    while rest and is_flag(rest[0]):
        word = rest.pop(0)
        has_code |= re.fullmatch(r"-\w*c\w*", word) is not None
        rest = rest[1:] if re.fullmatch(r"-\w*o", word) else rest
    if not has_code:
        _read_script_file(origin, rest, reading)
    elif rest:
        source = "the -c text" if origin.source == COMMAND else origin.source
        if not read_script(rest[0], source, reading, rest[2:], has_lines=False):
            reading.doubt(origin, "it starts no Python program that is known")


def _read_script_file(origin: Setting, words: Words, reading: Reading) -> None:
    named = origin._replace(value=words[0]) if words else None
    path = named and reading.find_file(named, "script")
    if path and not read_script(documents.text_of(path), path, reading, words[1:]):
        reading.doubt(origin._replace(key=path), "it starts no Python program that is known")


def _read_wrapper(origin: Setting, words: Words, reading: Reading) -> None:
    """Their flags are many, so the command is taken to start at the first known program."""
    name = origin.key
    starts = (at for at, word in enumerate(words) if _is_program(word) and "=" not in word)
    start = next(starts, len(words))
    own = list(words[:start])
    is_manager = name in ("uv", "poetry", "conda", "mamba", "micromamba")
    if start == len(words) or (is_manager and "run" not in own):
        reading.doubt(origin, "it starts no Python program that is known")
        return
    pairs = dict(pairwise(own))
    if is_manager:
        named = next((pairs[f] for f in ("-n", "--name", "-p", "--prefix") if f in pairs), None)
        prefix = reading.path(".venv")
        if name not in ("uv", "poetry"):
            prefix = (named and programs.conda_environment(named, reading)) or ""
        if not programs.activate(prefix or None, origin.source, reading):
            reading.doubt(origin, "its environment is not found; name it with --python")
    elif name.startswith("mpi") and (flag := next((f for f in ("-np", "-n") if f in pairs), None)):
        ranks = {"np": Setting(pairs[flag], origin.source, flag)}
        apply(Dialect(name, {"np": ("all_ranks", count)}), ranks, reading)
    assignments = [word for word in own if ASSIGNMENT.match(word)]
    python = ["python"] if name == "uv" and _is_entry(words[start]) else []
    known_missing = len(reading.missing)
    read_command([*assignments, *python, *words[start:]], origin.source, reading)
    if is_manager:  # it finds programs in its own way
        late = [each for each in reading.missing[known_missing:] if each[1] != "program"]
        reading.missing[known_missing:] = late


def _read_ourselves(origin: Setting, words: Words, reading: Reading) -> None:
    if list(words[:1]) == ["run"] and "--" in words:
        read_command(words[words.index("--") + 1 :], origin.source, reading)


def _read_other(origin: Setting, path: str | None, words: Words, reading: Reading) -> None:
    """A program of the user's own, which its first line may explain."""
    interpreter = program_name((path and programs.interpreter_of(path)) or "")
    file = origin.value if os.path.dirname(origin.value) else os.path.abspath(path or "")
    if path and interpreter == "python":
        _learn_interpreter(origin, path, reading)
        _read_entry({}, [file, *words], origin.source, reading)
    elif path and interpreter in SHELLS and (os.path.dirname(origin.value) or _is_program(path)):
        _read_script_file(origin, [file, *words], reading)
    elif path is None and origin.source == COMMAND:
        reading.missing.append((origin.source, "program", origin.value))
    elif origin.key in _CONTAINERS:
        reading.doubt(origin, "what runs inside it is not seen; start trainworthy there")
    else:
        reading.doubt(origin, "it is no known launcher, so its arguments are not read")


_TRAINERS = {  # the dialect, the commands that train, and the module that they come to
    "trl": (TRL, _TRL_COMMANDS, "trl.scripts.{}"),
    "axolotl": (AXOLOTL, ("train",), "axolotl.cli.{}"),
    "llamafactory-cli": (LLAMA_FACTORY, ("train",), "llamafactory.{}.tuner"),
    "lmf": (LLAMA_FACTORY, ("train",), "llamafactory.{}.tuner"),
}
_PYTHON_PROGRAMS = {
    "torchrun": _read_torchrun,
    "accelerate": _read_accelerate,
    "accelerate-launch": _read_accelerate,
    "deepspeed": _read_deepspeed,
    **dict.fromkeys(_TRAINERS, _read_trainer),
}
_READERS: dict[str, Callable[[Setting, Words, Reading], None]] = {
    **_PYTHON_PROGRAMS,
    "python": _read_python,
    "srun": _read_slurm,
    "sbatch": _read_slurm,
    "trainworthy": _read_ourselves,
}
