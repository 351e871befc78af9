"""The work of each call of the denoiser: counted in an untimed request, and only witnessed in timed ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .counter import Counter, layer_name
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


def _blocks(model: nn.Module) -> Iterator[str]:
    """The members of the outermost `ModuleList`s."""
    lists: list[str] = []
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(_is_within(path, outer) for outer in lists):
            lists.append(path)
            yield from (f"{path}.{name}".lstrip(".") for name, _ in module.named_children())


def _is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


@dataclass
class Call:
    """One call of the denoiser, as counted."""

    shapes: list[tuple[int, ...]]
    #: Work by block; that outside any block is under None.
    work: dict[str | None, Layers] = field(default_factory=dict)
    #: The modules of each block that did that work, in order.
    modules: dict[str, list[str]] = field(default_factory=dict)


class CallCounter(Counter):
    """Counts only inside the denoiser, and keeps each call and block apart."""

    def __init__(self, model: nn.Module, target_rows: Sequence[int] | None, **options: Any) -> None:
        super().__init__(model, **options)
        self._model, self._target_rows = model, target_rows
        self._block_paths = set(_blocks(model)) or {""}
        self.calls: list[Call] = []

    def __enter__(self) -> "CallCounter":
        super().__enter__()
        begin = lambda _, args, kwargs: self.calls.append(Call(_shapes(args, kwargs)))  # noqa: E731
        self._undo.enter_context(self._model.register_forward_pre_hook(begin, with_kwargs=True))
        return self

    def block_name(self, path: str) -> str:
        return self._map.translate(layer_name(path)) or "model"

    def _miss(self, name: str) -> None:
        if self._stack or "CUDAGraph" in name:
            super()._miss(name)

    def _valid_lengths(self, layer: str) -> Sequence[int | tuple[int, int]] | None:
        target = self._map.target(layer)
        declared = super()._valid_lengths(layer)
        return declared or (None if target is None or not self._target_rows else [self._target_rows[target]])

    def _book(self, shapes: Sequence[Shape]) -> None:
        if not self._stack or not self.calls:
            return
        super()._book(shapes)
        call, block = self.calls[-1], next((path for path in self._stack if path in self._block_paths), None)
        _add(call.work.setdefault(block, {}), self._ledger.take())
        if block is not None:
            call.modules.setdefault(block, []).append(self._stack[-1])


class Witness:
    """Cheap hooks that show which calls and blocks a timed request ran, with no synchronization.

    A skipped block's own hook may still fire, so the hook is on the last layer that works inside it.
    Compiled code is only watched from outside, where a hook cannot change what is compiled.
    """

    def __init__(self, model: nn.Module, counted: CallCounter, has_cache: bool) -> None:
        self._model, self.counted = model, counted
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
        with ExitStack() as undo:
            self._hook("", lambda args, kwargs: self.seen.append((_shapes(args, kwargs), set())), undo)
            for path in self._watched.keys() - {""}:
                self._hook(
                    path, lambda *_, path=path: self.seen[-1][1].add(path) if self.seen else None, undo
                )
            return undo.pop_all()

    def _hook(self, path: str, note: Callable[..., None], undo: ExitStack) -> None:
        module = self._model.get_submodule(path)
        if (compiled := module._compiled_call_impl) is not None:

            def outside(*args: Any, **kwargs: Any) -> Any:
                note(args, kwargs)
                return compiled(*args, **kwargs)

            undo.callback(setattr, module, "_compiled_call_impl", compiled)
            module._compiled_call_impl = outside
            return

        def hook(_: nn.Module, args: Any, kwargs: Any) -> None:
            # Traced into someone's graph, it sees nothing, and the missing calls reject the run.
            if not torch.compiler.is_compiling():
                note(args, kwargs)

        undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _ran_in(self, call: Call, block: str) -> bool:
        return self._last_layers[block] in call.modules.get(block, ())

    def work(self, calls: range) -> tuple[list[str], Layers]:
        """The blocks that these calls ran, and their carried-over counts."""
        blocks: list[str] = []
        layers: Layers = {}
        for index in calls:
            shapes, fired = self.seen[index]
            counted = self.counted.calls[index] if index < len(self.counted.calls) else None
            if counted is None or counted.shapes != shapes:
                raise RuntimeError(f"call {index} has shapes {shapes}, which the counted request's did not")
            _add(layers, list(counted.work.get(None, {}).items()))
            # Hits may differ from the counted request's, so any call that ran the block can stand in.
            others = [counted, *sorted(self.counted.calls, key=lambda call: call.shapes != shapes)]
            for path in (path for path in self._watched if path in fired or not path):
                for block in self._watched[path]:
                    if path not in self._compiled or self._ran_in(counted, block):
                        source = next(call for call in others if self._ran_in(call, block))
                        _add(layers, list(source.work[block].items()))
                        blocks.append(self.counted.block_name(block))
        return blocks, layers
