"""Python functions whose kernels PyTorch's dispatcher never sees, or sees only in pieces."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from . import _native, operators
from .operators import Arguments, between, kept_pairs
from .shapes import Attention, Shape

_BIAS = "torch.nn.attention.bias"
#: What every layer is full of, and which holds no attributes.
_PLAIN = {dict, OrderedDict, set, bool, int, type(None)}
_FLASH_MODULES = ["flash_attn", "flash_attn.flash_attn_interface", "flash_attn_interface", "flash_attn.cute"]
_FLASH_FUNCTIONS = [
    f"flash_attn_{packing}{fusion}func"
    for packing in ("", "varlen_")
    for fusion in ("", "kvpacked_", "qkvpacked_")
]
#: What can be seen to run, but not counted: module, class and function.
_OPAQUE = [
    ("torch.cuda", "CUDAGraph", "replay"),
    ("triton.runtime.jit", "JITFunction", "run"),
    ("flash_attn", "", "flash_attn_with_kvcache"),
    ("flashinfer", "BatchPrefillWithPagedKVCacheWrapper", "run"),
    ("flashinfer", "BatchDecodeWithPagedKVCacheWrapper", "run"),
    ("flashinfer", "BlockSparseAttentionWrapper", "run"),
    ("flashinfer", "VariableBlockSparseAttentionWrapper", "run"),
]


@dataclass
class EntryPoint:
    function: Callable[..., Any]
    name: str
    #: Takes the call's arguments. None means that the call cannot be counted.
    read: Callable[..., Sequence[Shape]] | None
    backend: str | None = None
    #: The class, for a method.
    owner: Any = None
    #: What the function needs around it to behave as it does outside a counter.
    around: Callable[[], AbstractContextManager[Any]] = nullcontext


def _by_name(
    function: Callable[..., Any], read: Callable[[Arguments], Attention]
) -> Callable[..., list[Shape]]:
    signature = inspect.signature(function)
    return lambda *args, **kwargs: [read({**signature.bind(*args, **kwargs).arguments, **kwargs})]


def _window(size: int | None) -> int | None:
    return None if size is None or size < 0 else size


def _flash(given: Arguments) -> Attention:
    query = given["q" if "q" in given else "qkv"]
    key = next(given[name] for name in ("k", "kv", "q", "qkv") if name in given)
    offsets = [given.get(f"cu_seqlens_{side}", given.get("cu_seqlens")) for side in "qk"]
    lengths = [(query.size(1), key.size(1))] * query.size(0)
    if offsets[0] is not None and offsets[1] is not None:
        used = [given.get(f"seqused_{side}") for side in "qk"]
        sides = [
            between(all_) if some is None else some.tolist()
            for all_, some in zip(offsets, used, strict=True)
            if all_ is not None
        ]
        lengths = list(zip(*sides, strict=True))
    before, after = map(_window, given.get("window_size", (-1, -1)))
    width = given.get("v", key).size(-1)
    return Attention(
        query.size(-2), query.size(-1), width, lengths, before, 0 if given.get("causal") else after, True
    )


def _flashinfer_single(given: Arguments) -> Attention:
    query = given["q"]
    rows = query.size(0) if query.dim() == 3 else 1
    keys = given["k"].size(1 if given.get("kv_layout") == "HND" else 0)
    heads, mask = query.size(-2), given.get("custom_mask")
    after = 0 if given.get("causal") and mask is None else None
    before, masked = _window(given.get("window_left")), kept_pairs(mask, heads * rows * keys)
    return Attention(heads, query.size(-1), given["v"].size(-1), [(rows, keys)], before, after, True, masked)


def _flashinfer_ragged(given: Arguments) -> Attention:
    plan, query = given["self"], given["q"]
    lengths = list(zip(between(plan._qo_indptr_buf), between(plan._kv_indptr_buf), strict=True))
    before, after = _window(plan._window_left), 0 if plan._causal else None
    return Attention(query.size(-2), query.size(-1), given["v"].size(-1), lengths, before, after, True)


def _sage(given: Arguments) -> Attention:
    q, k, v = (
        given[part].transpose(1, 2) if given.get("tensor_layout") == "NHD" else given[part] for part in "qkv"
    )
    lengths = [(q.size(2), k.size(2))] * q.size(0)
    return Attention(q.size(1), q.size(3), v.size(3), lengths, after=0 if given.get("is_causal") else None)


_KNOWN: list[tuple[tuple[str, str, str], Callable[[Arguments], Attention] | None, str | None]] = [
    *(((module, "", name), _flash, "flash-attn") for module in _FLASH_MODULES for name in _FLASH_FUNCTIONS),
    (("flashinfer", "", "single_prefill_with_kv_cache"), _flashinfer_single, "flashinfer"),
    (("flashinfer", "", "single_decode_with_kv_cache"), _flashinfer_single, "flashinfer"),
    (("flashinfer", "BatchPrefillWithRaggedKVCacheWrapper", "run"), _flashinfer_ragged, "flashinfer"),
    (("sageattention", "", "sageattn"), _sage, "sage"),
    *((place, None, None) for place in _OPAQUE),
]


@contextmanager
def _own_sdpa() -> Iterator[None]:
    """`CausalBias` knows SDPA by its identity, and would act as a mask of garbage for any other function."""
    wrapper = nn.functional.scaled_dot_product_attention
    nn.functional.scaled_dot_product_attention = torch._C._nn.scaled_dot_product_attention
    try:
        yield
    finally:
        nn.functional.scaled_dot_product_attention = wrapper


def loaded() -> Iterator[EntryPoint]:
    """The entry points of every library that has been imported. Later ones take precedence."""
    yield EntryPoint(
        nn.functional.scaled_dot_product_attention, "sdpa", operators.sdpa, "sdpa-math", None, _own_sdpa
    )
    for name in ("causal_lower_right", "causal_upper_left") if _BIAS in sys.modules else ():
        # PyTorch cannot make these under a dispatch mode.
        yield EntryPoint(
            getattr(sys.modules[_BIAS], name), name, lambda *_, **__: [], around=_disable_current_modes
        )
    for (module, class_name, name), read, backend in _KNOWN:
        holder = sys.modules.get(module)
        owner = getattr(holder, class_name, None) if class_name else None
        if function := getattr(owner if class_name else holder, name, None):
            full_name = ".".join(filter(None, (module, class_name, name)))
            yield EntryPoint(function, full_name, read and _by_name(function, read), backend, owner)
    for function, flops in operators.registered.items():
        if callable(function):
            yield EntryPoint(
                function, function.__name__, lambda *args, _flops=flops, **kwargs: [_flops(*args, **kwargs)]
            )


def _swap(replacements: dict[int, Callable[..., Any]], layers: Sequence[nn.Module]) -> None:
    """Replaces functions, given by their `id`, in modules, layers, their processors and their classes."""
    # PyTorch's internals compare functions by identity, so only its public names are replaced.
    public = [module for name, module in list(sys.modules.items()) if not name.startswith("torch.")]
    public += [nn.functional, sys.modules.get(_BIAS, nn.functional)]
    held = [value for layer in layers for value in vars(layer).values() if type(value) not in _PLAIN]
    objects = [*layers, *held]
    for holder in _native.holding([*public, *objects], list(replacements)):
        names = vars(holder)
        names.update({name: replacements[id(old)] for name, old in names.items() if id(old) in replacements})

    owners = [
        getattr(sys.modules.get(function.__module__), function.__qualname__.partition(".")[0], None)
        for function in filter(inspect.isfunction, operators.registered)
    ]
    classes = {base for kind in set(map(type, objects)) for base in kind.__mro__}
    for kind in classes.union(filter(inspect.isclass, owners)):
        for name, old in list(vars(kind).items()):
            if new := replacements.get(id(old.__func__ if isinstance(old, staticmethod) else old)):
                setattr(kind, name, new if inspect.isfunction(old) else staticmethod(new))


def replace(
    wrap: Callable[[EntryPoint], Callable[..., Any]], layers: Sequence[nn.Module], undo: ExitStack
) -> None:
    """Puts a wrapper wherever an entry point is named, which `from x import y` may do anywhere."""
    pairs = []
    for entry in loaded():
        if entry.owner is None:
            pairs.append((entry.function, wrap(entry)))
        else:
            undo.callback(setattr, entry.owner, entry.function.__name__, entry.function)
            setattr(entry.owner, entry.function.__name__, wrap(entry))
    # A search, and not a list of places, because a lazy import or attribute takes a wrapper meanwhile.
    undo.callback(lambda: _swap({id(wrapper): function for function, wrapper in pairs}, layers))
    _swap({id(function): wrapper for function, wrapper in pairs}, layers)
