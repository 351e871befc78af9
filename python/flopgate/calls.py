"""The work of each call of the denoiser: counted in an untimed request, and only witnessed in timed ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .counter import OTHER_THREAD, Counter, layer_name
from .shapes import Shape

#: Useful, redundant and padding FLOPs by layer.
Layers = dict[str, list[int]]


def _add(total: Layers, more: Sequence[tuple[str, list[int]]]) -> None:
    for name, work in more:
        total[name] = [a + b for a, b in zip(total.get(name, (0, 0, 0)), work, strict=True)]


def _shapes(*values: Any) -> list[tuple[int, ...]]:
    return [tuple(value.shape) for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _is_within(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(parent + ".")


def _is_list(module: nn.Module) -> bool:
    """A `Sequential` is a list of blocks if it repeats one compound module, and otherwise a single layer."""
    kinds = {(type(child), any(True for _ in child.children())) for child in module.children()}
    is_stack = isinstance(module, nn.Sequential) and len(kinds) == 1 and kinds.pop()[1]
    return is_stack or isinstance(module, nn.ModuleList)


def _flops(layers: Layers) -> int:
    return sum(map(sum, layers.values()))


def _blocks(model: nn.Module) -> Iterator[str]:
    """The members of the outermost lists of modules."""
    lists: list[str] = []
    for path, module in model.named_modules():
        if _is_list(module) and not any(_is_within(path, outer) for outer in lists):
            lists.append(path)
            yield from (f"{path}.{name}".lstrip(".") for name, _ in module.named_children())


def _is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


def _watch(module: nn.Module, note: Callable[[Any, Any], None], undo: ExitStack) -> None:
    """Tells `note` the arguments of each call.

    A real hook would turn PyTorch's fused layers off, and would run inside a compiled module. So this takes
    the place that `Module.compile` uses.
    """
    before = module._compiled_call_impl
    inner = before or module._call_impl

    def watched(*args: Any, **kwargs: Any) -> Any:
        # Traced into someone's graph, it sees nothing, and the missing calls reject the run.
        if not torch.compiler.is_compiling():
            note(args, kwargs)
        return inner(*args, **kwargs)

    def restore() -> None:
        # The engine may have compiled the module meanwhile.
        if module._compiled_call_impl is watched:
            module._compiled_call_impl = before

    undo.callback(restore)
    module._compiled_call_impl = watched


@dataclass
class Call:
    """One call of the denoiser, as counted."""

    shapes: list[tuple[int, ...]]
    #: Work by block; that outside any block is under None.
    work: dict[str | None, Layers] = field(default_factory=dict)
    #: The modules of each block that did that work, in order.
    modules: dict[str, list[str]] = field(default_factory=dict)
    #: Every module that was called, whether or not it worked.
    entered: set[str] = field(default_factory=set)


class CallCounter(Counter):
    """Counts only inside the denoiser, and keeps each call and block apart."""

    def __init__(
        self,
        model: nn.Module,
        target_rows: Sequence[int] | None,
        is_denoising: Callable[[], bool],
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self._model, self._target_rows, self._is_denoising = model, target_rows, is_denoising
        self._block_paths = set(_blocks(model)) or {""}
        self._outside: Layers = {}
        self.calls: list[Call] = []

    def __enter__(self) -> "CallCounter":
        super().__enter__()
        _watch(self._model, lambda *given: self.calls.append(Call(_shapes(*given))), self._undo)
        return self

    def finish(self) -> None:
        """Checks that the request's work was the denoiser's."""
        if not self.calls:
            raise RuntimeError(
                "no call of the model was seen; call it as `model(x)`, and compile it before serving"
            )
        # A sampler's own arithmetic is small. More is a second model.
        outside = _flops(self._outside)
        if 100 * outside > sum(_flops(layers) for call in self.calls for layers in call.work.values()):
            super()._miss(f"{outside:,} FLOPs in the denoise loop, outside the served model")

    def _enter(self, module: nn.Module, args: Any) -> None:
        super()._enter(module, args)
        if self.calls:
            self.calls[-1].entered.update(self._stack[-1:])

    def block_name(self, path: str) -> str:
        return self._map.translate(layer_name(path)) or "model"

    def _miss(self, name: str) -> None:
        if self._stack or "CUDAGraph" in name or (name == OTHER_THREAD and self._is_denoising()):
            super()._miss(name)

    def _valid_lengths(self, layer: str, sequences: int) -> Sequence[int | tuple[int, int]] | None:
        target = self._map.target(layer)
        declared = super()._valid_lengths(layer, sequences)
        return declared or (None if target is None or not self._target_rows else [self._target_rows[target]])

    def _book(self, shapes: Sequence[Shape]) -> None:
        if not self._stack or not self.calls:
            if self._is_denoising():
                super()._book(shapes)
                _add(self._outside, self._ledger.take())
            return
        super()._book(shapes)
        # By its path too, since a block whose `forward` is called directly is not on the stack.
        parents = accumulate(self._stack[-1].split("."), "{}.{}".format)
        block = next((path for path in (*self._stack, *parents) if path in self._block_paths), None)
        call = self.calls[-1]
        _add(call.work.setdefault(block, {}), self._ledger.take())
        if block is not None:
            call.modules.setdefault(block, []).append(self._stack[-1])


class Witness:
    """Cheap hooks that show which calls and blocks a timed request ran, with no synchronization.

    A skipped block's own hook may still fire, so the hook is on the last layer that works inside it.
    Compiled code is only watched from outside, where a hook cannot change what is compiled.
    """

    def __init__(self, model: nn.Module, counted: CallCounter, has_cache: bool) -> None:
        self._model, self.counted, self._has_cache = model, counted, has_cache
        fullest: dict[str, list[str]] = {}
        for call in counted.calls:
            for block, modules in call.modules.items():
                fullest[block] = max(fullest.get(block, []), modules, key=len)
        self._last_layers = {block: modules[-1] for block, modules in fullest.items()}
        compiled = [path for path, module in model.named_modules() if _is_compiled(module)]
        self._watched: dict[str, list[str]] = {}
        for block, layer in self._last_layers.items():
            outermost = next((path for path in compiled if _is_within(layer, path)), layer)
            if has_cache and outermost != layer and _is_within(block, outermost):
                raise RuntimeError(f"a cache inside the compiled module `{outermost}` cannot be watched")
            self._watched.setdefault(outermost, []).append(block)
        self._compiled = set(compiled)
        self.blocks_per_call = len(fullest)
        #: For each call so far: its shapes, and the watched modules that ran.
        self.seen: list[tuple[list[tuple[int, ...]], set[str]]] = []

    def watch(self) -> ExitStack:
        """Installs the hooks until the result is closed."""
        self.seen = []

        def note(path: str, *_: Any) -> None:
            if self.seen:
                self.seen[-1][1].add(path)

        with ExitStack() as undo:
            _watch(self._model, lambda *given: self.seen.append((_shapes(*given), set())), undo)
            for path in self._watched.keys() - {""}:
                _watch(self._model.get_submodule(path), partial(note, path), undo)
            return undo.pop_all()

    def _ran_in(self, call: Call, block: str) -> bool:
        return self._last_layers[block] in call.modules.get(block, ())

    def _carried(self, counted: Call, block: str) -> Layers:
        """Hits may differ from the counted request's, so any call that ran the block can stand in."""
        if not self._ran_in(counted, block):
            others = sorted(self.counted.calls, key=lambda call: call.shapes != counted.shapes)
            counted = next(call for call in others if self._ran_in(call, block))
        return counted.work[block]

    def confirm(self, again: CallCounter) -> None:
        """Fails unless a later count finds the carried-over work. The hooks cannot see inside a block."""
        first = self.counted
        changes = [
            f"its {what} were {sorted(before)} and are {sorted(after)}"
            for what, before, after in (
                ("attention backends", first.backends, again.backends),
                ("uncounted operators", first.uncounted, again.uncounted),
            )
            if set(before) != set(after)
        ]
        for index, (before, after) in enumerate(zip(first.calls, again.calls, strict=False)):
            for block in (None, *self._last_layers):
                if block is None or not self._has_cache:
                    carried = before.work.get(block, {})
                elif self._last_layers[block] in after.entered:
                    carried = self._carried(before, block)
                else:
                    continue
                was, now = _flops(carried), _flops(after.work.get(block, {}))
                # A mask that depends on the numbers may keep a few more or fewer pairs.
                if 1000 * abs(was - now) > was:
                    changes.append(
                        f"`{block or 'model'}` did {was:,} FLOPs in call {index} and now does {now:,}"
                    )
        if changes:
            raise RuntimeError(
                f"the engine changed after its first request: {changes[0]}. "
                "If it reuses work between requests on purpose, serve it with one_time_work=True"
            )

    def work(self, calls: range) -> tuple[list[str], Layers]:
        """The blocks that these calls ran, and their carried-over counts."""
        if not self.seen:
            raise RuntimeError(
                "no call of the model could be watched; compile the module, not a function around it"
            )
        blocks: list[str] = []
        layers: Layers = {}
        for index in calls:
            shapes, fired = self.seen[index]
            counted = self.counted.calls[index] if index < len(self.counted.calls) else None
            if counted is None or counted.shapes != shapes:
                raise RuntimeError(f"call {index} has shapes {shapes}, which the counted request's did not")
            _add(layers, list(counted.work.get(None, {}).items()))
            for path in (path for path in self._watched if path in fired or not path):
                for block in self._watched[path]:
                    if path not in self._compiled or self._ran_in(counted, block):
                        _add(layers, list(self._carried(counted, block).items()))
                        blocks.append(self.counted.block_name(block))
        return blocks, layers
