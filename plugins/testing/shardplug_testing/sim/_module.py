"""`torch.sim`, with the device's generator, stream and events."""

import contextlib
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from shardplug_testing.sim import _queue


class Generator:
    """Like CUDA's, its state is a seed and an offset, and its values are not the CPU's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.manual_seed(torch.initial_seed())

    def manual_seed(self, seed: int) -> Self:
        self._seed, self._offset = seed % 2**64, 0
        return self

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset = offset

    def get_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self._packed()), dtype=torch.uint8).clone()

    def set_state(self, state: Tensor) -> None:
        self._seed, self._offset = struct.unpack("QQ", state.numpy().tobytes())

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Lend the CPU's generator to one kernel, seeded from this one's state."""
        with self._lock, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(self._packed()))
            self._offset += 4
            yield

    def _packed(self) -> bytes:
        return struct.pack("QQ", self._seed, self._offset)


generator = Generator()


class Event:
    """A place in the device's work."""

    _launches = -1

    def record(self, stream: object = None) -> None:
        self._launches = _queue.launches

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """Order a stream after this event, which the only stream always is."""

    def synchronize(self) -> None:
        """This counts as a wait only if the device has no later work to go on with."""
        _queue.refuse_in_capture("a wait for an event")
        if self._launches == _queue.launches:
            _queue.wait("event")
        _queue.raise_failure()


class Stream(torch.Stream):
    """The device's only stream."""

    def record_event(self, event: Any = None) -> Any:
        (event := event or Event()).record()
        return event

    def synchronize(self) -> None:
        _queue.wait("synchronize")


class DeviceModule:
    """What `torch.cuda` is to CUDA. Each process has one card."""

    default_generators = (generator,)
    Event = Event
    _initialized = True  # or activation checkpointing would not save the generator's state

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: object) -> None:
        pass

    def device(self, device: object) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def current_stream(self, device: object = None) -> Stream:
        return Stream(stream_id=0, device_index=0, device_type=_PRIVATE_USE)

    def synchronize(self, device: object = None) -> None:
        _queue.wait("synchronize")

    def is_current_stream_capturing(self) -> bool:
        return bool(_queue.capturing)

    def manual_seed(self, seed: int) -> None:
        generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return generator.initial_seed()

    def get_rng_state(self, device: object = None) -> Tensor:
        return generator.get_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        generator.set_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


_PRIVATE_USE = int(torch._C._autograd.DeviceType.PrivateUse1)  # type: ignore[call-overload]


def install() -> None:
    """Send these calls to `torch.sim`. In C++ they would do nothing, and go uncounted."""
    for name in ("current_stream", "synchronize"):
        setattr(torch.accelerator, name, getattr(torch.get_device_module("sim"), name))
