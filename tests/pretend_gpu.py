"""A device that is not the CPU, for running and counting the GPU's code without one.

Its tensors wrap CPU tensors. Like a GPU, it refuses an operation that mixes the two devices. It
counts the bytes that cross, the launches, the FLOPs, its memory traffic and its peak memory.
Once `hollow`, it keeps no floats, so that tensors of any size take no memory.

Importing this registers the device for the whole process, so tests do that in one of their own.
"""

import math
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
CPU, META, MEMORY = torch.device("cpu"), torch.device("meta"), 80 * 10**9

_ALLOCATING = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_GATHERING = {aten.index, aten.index_select, aten.gather, aten.embedding}
_LARGEST_REAL = 1 << 21  # whole numbers that a hollow device still keeps in one tensor


@dataclass
class Counts:
    up: int = 0  # bytes from the host
    down: int = 0
    launches: int = 0
    traffic: int = 0  # the bytes that its operations read and write
    flops: Counter = field(default_factory=Counter)  # by the bytes of an operand's value
    held: int = 0
    peak: int = 0


class _State:
    counts, hollow, lock = Counts(), False, threading.RLock()
    storages: dict = {}  # noqa: RUF012
    results: dict = {}  # noqa: RUF012


@contextmanager
def counting(hollow=False):
    _State.counts = Counts(held=_State.counts.held, peak=_State.counts.held)
    _State.hollow = hollow
    yield _State.counts


def launch(traffic):
    """Count a kernel that is not one of torch's."""
    _State.counts.launches += 1
    _State.counts.traffic += traffic


class _Backend(backend_registration._DummyBackendModule):
    get_rng_state = staticmethod(lambda device: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device: None)
    manual_seed = staticmethod(lambda seed: None)
    mem_get_info = staticmethod(lambda device: (MEMORY - _State.counts.held, MEMORY))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


backend_registration._setup_privateuseone_for_python_backend("pretend", _Backend())
GPU = torch.device("pretend", 0)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        shape = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=GPU, **shape)

    def __init__(self, inner):
        self.inner = inner
        _track(inner.untyped_storage())

    def __repr__(self):
        return f"OnGpu({self.inner})"

    def __reduce_ex__(self, protocol):
        raise TypeError("A tensor of the GPU must not leave its process.")

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def tolist(self):
        return self.cpu().tolist()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.inner = other.inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, *args, **(kwargs or {}))


def _track(storage):
    if (key := storage._cdata) not in _State.storages:
        _State.storages[key], counts = storage.nbytes(), _State.counts
        counts.held += storage.nbytes()
        counts.peak = max(counts.peak, counts.held)
        weakref.finalize(storage, _release, key)


def _release(key):
    _State.counts.held -= _State.storages.pop(key)


def _mapped(change, x):
    """Arguments and results nest only in lists. torch's own tree functions take far longer."""
    if isinstance(x, torch.Tensor):
        return change(x)
    return type(x)([_mapped(change, one) for one in x]) if type(x) in (list, tuple) else x


def _tensors(x):
    found = []
    _mapped(found.append, x)
    return found


def _dispatch(func, *args, **kwargs):
    if torch.is_inference_mode_enabled() and func._can_decompose():  # autograd would have
        return func.decompose(*args, **kwargs)
    if func.is_view and not kwargs:
        with torch.inference_mode(args[0].is_inference()):
            return _mapped(OnGpu, func(args[0].inner, *args[1:]))
    with _State.lock:
        tensors = _tensors((args, *kwargs.values()))
        target = args[0].device if func is aten.copy_.default else kwargs.get("device") or GPU
        _count_copy(func, args, tensors, target)
        args = _mapped(_unwrapped, args)
        kwargs = {key: _mapped(_unwrapped, x) for key, x in kwargs.items()}
        if kwargs.get("device") and target.type == GPU.type:
            kwargs["device"] = CPU
        if target == META:
            return func(*args, **kwargs)
        found = (_run_hollow if _State.hollow else _run_real)(func, args, kwargs, target)
        if target == CPU:
            return found
        found = tuple(found) if isinstance(found, tuple) else found
        _count_work(func, args, kwargs, found)
        own = (
            {id(x.inner): x for x in tensors if isinstance(x, OnGpu)}
            if func._schema.is_mutable
            else {}
        )
        return _mapped(lambda x: own[id(x)] if id(x) in own else OnGpu(x), found)


def _unwrapped(x):
    return x.inner if isinstance(x, OnGpu) else x


def _count_copy(func, args, tensors, target):
    on_host = [x for x in tensors if not isinstance(x, OnGpu)]
    if func in (aten.copy_.default, aten._to_copy.default):
        source = args[func is aten.copy_.default]
        if not isinstance(source, OnGpu):
            _State.counts.up += source.nbytes
        elif target == CPU:
            _State.counts.down += source.nbytes
    elif any(x.dim() for x in on_host) and not (
        func.overloadpacket in _INDEXING and isinstance(args[0], OnGpu) and _are_indices(on_host)
    ):
        raise RuntimeError(f"Expected all tensors of {func} to be on the same device.")


def _are_indices(tensors):
    return not any(x.is_floating_point() and x.dim() for x in tensors)


def _count_work(func, args, kwargs, found):
    inputs, outputs = _tensors(args), _tensors(found)
    packet = func.overloadpacket
    if func.is_view or packet in (*_ALLOCATING, aten._unsafe_view, aten.unsafe_split):
        return
    if packet in _GATHERING:  # they read only what they return
        inputs = outputs
    elif packet in _INDEXING:
        inputs = outputs = inputs[1:]
    launch(sum(map(_bytes_touched, [*inputs, *outputs])))
    if packet in flop_registry:
        flops = flop_registry[packet](*args, **kwargs, out_val=found)
    elif packet is aten._grouped_mm:
        flops = 2 * args[0].numel() * args[1].shape[-1]
    elif packet is aten.linalg_cholesky_ex:
        flops = args[0].numel() * args[0].shape[-1] // 3
    else:
        return
    _State.counts.flops[outputs[0].element_size()] += flops


def _bytes_touched(x):
    return x.element_size() * math.prod(n for n, s in zip(x.shape, x.stride(), strict=True) if s)


def _run_real(func, args, kwargs, target):
    if func is aten.histc.default:  # which a CPU has only for floats
        return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    return func(*args, **kwargs)


def _run_hollow(func, args, kwargs, target):
    """Floats have only shapes. Small whole numbers keep their values, which steer the code."""
    tensors = _tensors(args)
    if any(x.is_meta for x in tensors):
        if func in (aten._local_scalar_dense.default, aten.equal.default):
            return 0.0 if args[0].is_floating_point() and func is not aten.equal.default else True
        if target == CPU:  # the host gets ones that take no memory
            dtype = kwargs.get("dtype") or args[0].dtype
            return torch.ones((), dtype=dtype).expand(args[0].shape)
        if func is aten.topk.default:
            return _even_choice(*args, **kwargs)
        if func._schema.is_mutable and isinstance(args[0], torch.Tensor):
            return args[0]
    elif func is aten.histc.default:
        return _run_real(func, args, kwargs, target)
    elif target == CPU or (
        tensors and all(map(_keeps_values, tensors)) and _is_exact(func, kwargs)
    ):
        found = func(*args, **kwargs)
        if target == CPU or func.is_view or func._schema.is_mutable:
            return found
        return _mapped(lambda x: x if _keeps_values(x) else x.to(META), found)
    found = _on_meta(func, args, kwargs)
    if not tensors and _keeps_values(found):
        return func(*args, **kwargs)
    return found


def _keeps_values(x):
    return x.dtype in (torch.int64, torch.int32, torch.bool) and x.numel() <= _LARGEST_REAL


def _is_exact(func, kwargs):
    return not (kwargs.get("dtype") or torch.int64).is_floating_point


def _on_meta(func, args, kwargs):
    """Working out a shape is slow, and the same ones come again and again."""
    if func is aten.index.Tensor:  # a mask's values decide the size
        masks = (
            i.nonzero().unbind(1)
            if i is not None and i.dtype == torch.bool and not i.is_meta
            else [i]
            for i in args[1]
        )
        args = args[0], [i for some in masks for i in some]
    is_view = func.is_view or func.overloadpacket is aten._unsafe_view
    key = func, repr((_mapped(_layout, args), kwargs))
    if is_view or key not in _State.results:
        args = _mapped(lambda x: x.to(META), args)
        if func is aten._grouped_mm.default:  # whose own rule takes only bfloat16
            found = args[0].new_empty(len(args[0]), args[1].shape[-1])
        else:
            found = func(*args, **kwargs | ({"device": META} if "device" in kwargs else {}))
        if is_view:
            return found
        _State.results[key] = tuple(found) if isinstance(found, tuple) else found
    return _mapped(_blank, _State.results[key])


def _layout(x):
    return x.shape, x.stride(), x.dtype


def _blank(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=META)


def _even_choice(scores, count, dim=-1, *_, **__):
    """Each row takes the next `count` places, so a router gives all experts equally many tokens."""
    shape = (*scores.shape[:-1], count)
    if dim not in (-1, scores.dim() - 1):
        return aten.topk.default(scores, count, dim)
    return scores.new_empty(shape), torch.arange(math.prod(shape)).view(shape) % scores.shape[-1]


# Operations that have no tensor of ours among their arguments, and the copy in `torch.tensor`.
_LIBRARY = torch.library.Library("aten", "IMPL")
for _op in (
    *(aten.empty_strided.default, aten.empty.memory_format, aten.linspace.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default),
):
    _LIBRARY.impl(_op, partial(_dispatch, _op), "PrivateUse1")
_LIBRARY.impl(
    "_copy_from", lambda source, to, *_: _dispatch(aten.copy_.default, to, source), "PrivateUse1"
)
