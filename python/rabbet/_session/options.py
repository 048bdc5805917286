"""The options of a session and of a run. Each is honoured, cannot change a result, or is refused."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

NO_CPU = "session.disable_cpu_ep_fallback"
NO_WAIT = "disable_synchronize_execution_providers"
SHRINK = "memory.enable_memory_arena_shrinkage"

# From a key to the values that it may have, or to None for any.
Entries = Mapping[str, tuple[str, ...] | None]

SESSION_ENTRIES: Entries = {
    NO_CPU: ("0", "1"),
    "session.load_model_format": ("ONNX",),
    # These ask for other arithmetic.
    "mlas.enable_gemm_fastmath_arm64_bfloat16": ("0",),
    "optimization.enable_gelu_approximation": ("0",),
    "session.set_denormal_as_zero": ("0",),
    # These are about onnxruntime's threads, allocators and rewrites.
    **dict.fromkeys(
        [
            "optimization.disable_specified_optimizers",
            "session.disable_aot_function_inlining",
            "session.disable_prepacking",
            "session.dynamic_block_base",
            "session.force_spinning_stop",
            "session.inter_op.allow_spinning",
            "session.intra_op.allow_spinning",
            "session.intra_op_thread_affinities",
            "session.use_device_allocator_for_initializers",
            "session.use_env_allocators",
            "session.x64quantprecision",  # Rabbet's integer sums never saturate
        ]
    ),
}
RUN_ENTRIES: Entries = {NO_WAIT: ("0", "1"), SHRINK: None, "gpu_graph_id": None}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class Off:
    """An option that libraries read, or set to its default, and that Rabbet cannot switch on."""

    def __init__(self, default: bool | str, instead: str) -> None:
        self._default, self._instead = default, instead

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, options: object, owner: type | None = None) -> Any:
        return self._default

    def __set__(self, options: object, value: object) -> None:
        if value:
            raise AttributeError(f"Rabbet has no {self._name}: {self._instead}")


@dataclass(slots=True)
class SessionOptions:
    """Setting an option that is not here is an error."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_cpu_mem_arena: bool = True
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    enable_profiling = Off(False, "use `rabbet profile`")
    optimized_model_filepath = Off("", "use `rabbet build`")

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _checked(key, value, SESSION_ENTRIES)

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The session then shows this size in place of the name, and refuses any other."""
        self._sizes[name] = size


@dataclass(slots=True)
class RunOptions:
    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _checked(key, value, RUN_ENTRIES)

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _checked(key: str, value: str, known: Entries) -> str:
    if not isinstance(value, str):
        raise TypeError(f"the value of {key!r} must be a string, but got {value!r}")
    if key not in known:
        raise ValueError(f"Rabbet cannot honour the config entry {key!r}: it takes {', '.join(sorted(known))}")
    if (allowed := known[key]) is not None and value not in allowed:
        raise ValueError(f"Rabbet cannot honour {key}={value!r}: it must be {' or '.join(map(repr, allowed))}")
    return value


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"these options have no config entry {key!r}")
    return entries[key]
