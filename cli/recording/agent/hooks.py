"""Wraps the parts of PyTorch that tell when a step ends, and when a rank or a profiler starts.

PyTorch's own global hooks would not do. An optimizer's hook runs inside its `Optimizer.step#`
annotation, which a marker would then cut in two. A module's hook changes what torch.compile traces.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import flags, places
from .dynamo import Dynamo
from .protocol import BY_MODULE, BY_OPTIMIZER, Settings
from .recorder import Call, Recorder
from .responder import RESPONDER

_WRAPPED = "_tracegraph_wrapped"


def _parameters_of(optimizer: Any) -> Iterator[Any]:
    groups = getattr(optimizer, "param_groups", None) or ()
    return (parameter for group in groups for parameter in group.get("params", ()))


def _optimizer_call(optimizer: Any, updated: bool = True) -> Call:
    # By its first parameter, a wrapper is the optimizer it wraps, and a rebuilt one stays the same.
    return Call(
        kind=BY_OPTIMIZER,
        identity=id(next(_parameters_of(optimizer), optimizer)),
        class_name=type(optimizer).__name__,
        parameters=lambda: _parameters_of(optimizer),
        updated=updated,
    )


class Hooks:
    def __init__(self, torch: Any, settings: Settings) -> None:
        self._torch, self._settings = torch, settings
        self.recorder = Recorder(torch, settings)
        self._models: set[int] = set()
        self._scaler_reached_optimizer = False
        # Per thread, the wrappers that a call is inside.
        self._inside: set[tuple[int, str]] = set()

    def install(self) -> None:
        torch = self._torch
        if not hasattr(torch, "compiler"):
            raise RuntimeError(f"record needs PyTorch 2.1 or later, not {torch.__version__}.")
        self._dynamo = Dynamo(torch)
        os.register_at_fork(after_in_child=self._after_fork)
        self._watch_optimizers()
        if self.recorder.counts == BY_MODULE:
            module = torch.nn.Module
            module.__call__ = self._wrap(module.__call__, BY_MODULE, "module", self._module_called)
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        scaler.step = self._wrap(scaler.step, BY_OPTIMIZER, "scaler", self._scaler_stepped)
        profiler = torch.autograd.profiler
        self._watch_profiler(profiler.profile, "_prepare_trace")
        self._watch_profiler(profiler.emit_nvtx, "__enter__")
        self._watch_profiler(profiler.emit_itt, "__enter__")
        _announce_ranks(torch)
        _hide_traceback_of_our_stop()
        if self._settings.memory:
            # Initialising CUDA here would break a fork, and ignore a later CUDA_VISIBLE_DEVICES.
            torch.cuda._lazy_call(lambda: self.recorder.start_snapshots())

    def _after_fork(self) -> None:
        """The child may be a rank, unless its parent is one whose profiler has started."""
        parent, self.recorder = self.recorder, Recorder(self._torch, self._settings)
        is_helper = parent.is_profiling or parent.reporter.finished
        self.recorder.counts = None if is_helper else parent.counts
        self._inside.clear()

    def _wrap(self, method: Any, kind: str, group: str, after: Callable[..., None]) -> Any:
        """Call `after` when the outermost of a group of methods returns, while `kind` counts."""
        hooks, inside = self, self._inside
        is_compiling, set_eval_frame = self._dynamo.is_compiling, self._dynamo.set_eval_frame

        @functools.wraps(method)
        def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Under torch.compile only these two lines are traced, so its graphs stay the same.
            if is_compiling() or hooks.recorder.counts != kind:
                return method(self, *args, **kwargs)
            place = (threading.get_ident(), group)
            if place in inside:
                return method(self, *args, **kwargs)
            inside.add(place)
            try:
                result = method(self, *args, **kwargs)
            finally:
                inside.discard(place)
            compiler = set_eval_frame(None)
            try:
                after(self, args, kwargs)
            finally:
                set_eval_frame(compiler)
            return result

        # The profiler's Python tracer takes any frame with the code of Module.__call__ for a
        # module's, and reads its `self`. So each wrapper has that argument, and code of its own.
        wrapper.__code__ = wrapper.__code__.replace(co_name=f"{group}_call")  # type: ignore[attr-defined]
        setattr(wrapper, _WRAPPED, True)
        self._dynamo.never_compile(wrapper)
        return wrapper

    def _wrap_step(self, step: Any) -> Any:
        wrapper = self._wrap(step, BY_OPTIMIZER, "optimizer", self._optimizer_stepped)
        if hasattr(step, "__wrapped__"):
            # The compiler of PyTorch 2.1 peels one wrapper off, meaning to drop the annotation.
            wrapper.__wrapped__ = self._wrap_step(step.__wrapped__)
        return wrapper

    def _watch_optimizers(self) -> None:
        """Each class has its own `step`, so it is wrapped when its first instance appears."""
        optimizer_class = self._torch.optim.Optimizer
        # PyTorch wraps `step` in its annotation here, on creation and on unpickling.
        annotate = optimizer_class._patch_step_function

        @functools.wraps(annotate)
        def annotate_and_wrap(optimizer: Any) -> None:
            annotate(optimizer)
            owner = type(optimizer)
            if not getattr(owner.step, _WRAPPED, False):
                owner.step = self._wrap_step(owner.step)
            self.recorder.optimizer_created()

        optimizer_class._patch_step_function = annotate_and_wrap

    def _optimizer_stepped(self, optimizer: Any, *_: Any) -> None:
        self._scaler_reached_optimizer = (threading.get_ident(), "scaler") in self._inside
        self.recorder.observe(lambda: _optimizer_call(optimizer))

    def _scaler_stepped(self, _: Any, args: Any, kwargs: Any) -> None:
        """A step whose gradients overflowed never reaches the optimizer, and ends all the same."""
        reached, self._scaler_reached_optimizer = self._scaler_reached_optimizer, False
        is_inside_wrapper = (threading.get_ident(), "optimizer") in self._inside
        if not reached and not is_inside_wrapper:
            optimizer = args[0] if args else kwargs.get("optimizer")
            self.recorder.observe(lambda: _optimizer_call(optimizer, updated=False))

    def _module_called(self, module: Any, *_: Any) -> None:
        # DataParallel calls its replicas on other threads, inside the outermost call.
        if not getattr(module, "_is_replica", False):
            self.recorder.observe(lambda: self._module_call(module))

    def _module_call(self, module: Any) -> Call | None:
        """None for a module without weights, such as a transform that runs once a sample."""
        if id(module) not in self._models:
            # A quantized model keeps its weights outside its parameters.
            has_weights = next(module.parameters(), None) is not None or (
                next(module.children(), None) is not None and module.state_dict()
            )
            if not has_weights:
                return None
            self._models.add(id(module))
        uncompiled = vars(module).get("_modules", {}).get("_orig_mod", module)
        return Call(
            kind=BY_MODULE,
            identity=id(uncompiled),
            class_name=type(uncompiled).__name__,
            parameters=module.parameters,
        )

    def _watch_profiler(self, owner: Any, name: str) -> None:
        start = getattr(owner, name)

        @functools.wraps(start)
        def announce_and_start(profiler: Any, *args: Any, **kwargs: Any) -> Any:
            recorder = self.recorder
            # Inductor times kernels with a short profile while it compiles the first step.
            is_harmless = not recorder.is_profiling and _is_called_by("torch._inductor")
            is_enabled = getattr(profiler, "enabled", True)
            if is_enabled and not recorder.is_driving_profiler and not is_harmless:
                recorder.own_profiler_starts()
            return start(profiler, *args, **kwargs)

        setattr(owner, name, announce_and_start)


def _is_called_by(package: str) -> bool:
    """Whether the first caller outside the profiler is in `package`."""
    frame: Any = sys._getframe(2)
    while frame and "profiler" in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__", "").startswith(package))


def _announce_ranks(torch: Any) -> None:
    """For the ranks whose environment does not say which they are."""
    if torch.distributed.is_available():
        join = torch.distributed.init_process_group

        @functools.wraps(join)
        def join_and_announce(*args: Any, **kwargs: Any) -> Any:
            RESPONDER.watch()  # a fork has no thread yet
            result = join(*args, **kwargs)
            places.announce(places.label("RANK", torch.distributed.get_rank()), os.getpid())
            return result

        torch.distributed.init_process_group = join_and_announce
        torch.distributed.distributed_c10d.init_process_group = join_and_announce
    if spawn := sys.modules.get("torch.multiprocessing.spawn"):
        create = spawn.ProcessContext.__init__

        @functools.wraps(create)
        def create_and_announce(context: Any, *args: Any, **kwargs: Any) -> None:
            create(context, *args, **kwargs)
            for index, pid in enumerate(context.pids()):
                places.announce(places.label(places.SPAWNED, index), pid)

        spawn.ProcessContext.__init__ = create_and_announce


def _hide_traceback_of_our_stop() -> None:
    """torchrun answers SIGTERM with a page of traceback, which would read as a crash."""
    show = sys.excepthook

    def show_unless_stopped(kind: Any, error: Any, traceback: Any) -> None:
        if not (kind.__name__ == "SignalException" and flags.is_set(flags.STOPPING)):
            show(kind, error, traceback)

    sys.excepthook = show_unless_stopped


def attach(torch: Any, settings: Settings) -> None:
    hooks = Hooks(torch, settings)
    with hooks.recorder.guarded():
        hooks.install()
