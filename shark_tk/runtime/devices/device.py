"""`tk.Device` and `tk.Stream`, and the device and stream that are current."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, NoReturn, TypeVar

from shark_tk import targets
from shark_tk.errors import BadTypeError, BadValueError, DeviceError, Error
from shark_tk.runtime import dlpack
from shark_tk.runtime.devices import timelines
from shark_tk.runtime.devices.backends.protocol import Backend, DriverDevice, check_answer
from shark_tk.runtime.devices.backends.registry import REGISTRY
from shark_tk.runtime.devices.foreign_streams import ForeignLaunches, launches_of
from shark_tk.runtime.iree_runtime import load_runtime
from shark_tk.runtime.scopes import ScopedContext, Settings
from shark_tk.targets.cpu import CpuTarget

if TYPE_CHECKING:
    from shark_tk.runtime.devices.hal import DeviceConnection

_Value = TypeVar("_Value")
_ACCEPTED: dict[type, Any] = {str: str, int: numbers.Integral, tuple: tuple | list}


class _Property(Generic[_Value]):
    """A device property from the back end, or None. One that is not `live` is read only once."""

    def __init__(self, type: type[_Value], *, live: bool = False) -> None:
        self._type, self._is_live = type, live

    def check(self, value: object) -> None:
        if value is not None and not isinstance(value, _ACCEPTED[self._type]):
            raise TypeError(f"`{self._name}` must be {self._type.__name__} or None, not {value!r}")

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, device: Device | None, owner: type) -> _Value | None:
        if device is None:
            return self  # type: ignore[return-value]
        return (device._read_properties() if self._is_live else device._readings).get(self._name)

    def __set__(self, device: Device, value: object) -> None:
        raise AttributeError(f"`{self._name}` is a reading, and cannot be set")


class Device:
    """A device. It need not be present: see `exist`.

    A property is None if the device is absent, or if nothing can say what it is.

    Args:
        name: A kind and an optional index, such as "cpu", "vulkan:0" or "cuda:1".

    Example:
        >>> device = tk.Device("cuda:9")
        >>> device.kind, device.index, device.exist
        ('cuda', 9, False)
    """

    device_name = _Property(str)
    max_threads_per_block = _Property(int)
    warp_size = _Property(int)
    max_shared_memory_per_block = _Property(int)
    compute_version = _Property(str)
    max_clock_rate = _Property(int)  # in kHz
    multi_processor_count = _Property(int)
    max_thread_dimensions = _Property[tuple[int, ...]](tuple)
    api_version = _Property(str)
    driver_version = _Property(str)
    l2_cache_size_bytes = _Property(int)
    total_global_memory = _Property(int)
    available_global_memory = _Property(int, live=True)
    texture_spatial_limit = _Property(int)

    # One object for each device, so that a launch compares and hashes them at no cost.
    _instances: ClassVar[dict[tuple[Backend, int], Device]] = {}
    _backend: Backend
    _index: int

    def __new__(cls, name: str | Device = "cpu") -> Device:
        if isinstance(name, Device):
            return name
        device = super().__new__(cls)
        device._backend, device._index = key = _parse(name)
        return cls._instances.setdefault(key, device)

    @property
    def kind(self) -> str:
        """Such as "cpu" or "cuda"."""
        return self._backend.kind

    @property
    def index(self) -> int:
        """Its number among the devices of its kind."""
        return self._index

    @property
    def exist(self) -> bool:
        """Whether it is present."""
        return self._index < len(_listing(self._backend).devices)

    def dlpack_device_type(self) -> int:
        """The `DLDeviceType` of arrays on this device.

        Example:
            >>> tk.Device("cuda").dlpack_device_type()
            2
        """
        return int(self._backend.dlpack_types[0])

    def create_stream(self) -> Stream:
        """A new `tk.Stream` on this device.

        Example:
            >>> tk.Device("cpu").create_stream()
            <stream on cpu>
        """
        return Stream(self)

    def sync(self, stream: Stream | None = None) -> None:
        """Waits for queued launches, and raises if one failed.

        Args:
            stream: One of this device's streams. By default it waits for all of them, and for
                the launches on PyTorch's streams.

        Example:
            >>> device = tk.Device("cpu")
            >>> device.sync(device.create_stream())
        """
        if stream is None:
            self._require()
            timelines.finish_all(self)
            self._foreign_launches.wait_for_replays()
        else:
            check_stream(stream, self).sync()

    def __str__(self) -> str:
        return "cpu" if self is CPU else f"{self.kind}:{self._index}"

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __reduce__(self) -> tuple[type[Device], tuple[str]]:
        return Device, (str(self),)

    def _require(self) -> DriverDevice:
        listing = _listing(self._backend)
        if not self.exist:
            raise DeviceError(f"the device {self} is not present{listing.why}. {what_is_present()}")
        return listing.devices[self._index]

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Call the back end about this device. A plug-in's fault is reported by its name."""
        listed = self._require()
        try:
            return check_answer(method, getattr(self._backend, method)(listed, *arguments))
        except Exception as error:
            fault = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise DeviceError(f"the back end `{self.kind}` failed on {self}. {fault}") from error

    def _read_properties(self) -> Mapping[str, Any]:
        try:
            readings = dict(self._backend.properties(self._require())) if self.exist else {}
            for name in readings.keys() & PROPERTIES:
                vars(Device)[name].check(readings[name])
            return readings
        except Exception as error:
            REGISTRY.report(self.kind, error)
            return {}

    @functools.cached_property
    def _readings(self) -> Mapping[str, Any]:
        return self._read_properties()

    @functools.cached_property
    def _target(self) -> targets.Target:
        named = self._ask("target")
        try:
            target = named if isinstance(named, targets.Target) else targets.find_target(named)
        except BadValueError as error:
            raise DeviceError(f"there is no code generator for {self}: {error}") from None
        is_host = self._backend.driver.startswith("local-")
        if is_host and not (isinstance(target, CpuTarget) and target.runs_here()):
            raise DeviceError(f"{self} runs on this CPU, which cannot run code for {target.name}")
        return dataclasses.replace(target, flags=tuple(self._ask("compile_flags", target.flags)))

    @functools.cached_property
    def _max_argument_bytes(self) -> int | None:
        limit: int | None = self._ask("max_argument_bytes")
        return limit

    @property
    def _foreign_launches(self) -> ForeignLaunches:
        return launches_of(self, lambda: self._ask("synchronize"))

    def _connect(self) -> DeviceConnection:
        """Opens it. Whatever keeps one of IREE's objects must keep the connection alive too."""
        load_runtime()
        from shark_tk.runtime.devices.hal import DEVICES, DeviceConnection

        def connect(vm: Any) -> DeviceConnection:
            listed = self._require()
            return DeviceConnection(vm, str(self), self._backend, listed, self._foreign_launches)

        return DEVICES.open(self, connect)


PROPERTIES = tuple(name for name, x in vars(Device).items() if isinstance(x, _Property))


class Stream(ScopedContext):
    """A queue of launches, from `Device.create_stream`. They return at once, and run in order.

    `with stream:` makes it current in this thread. Leaving the block neither waits nor closes it.

    Args:
        device: A `tk.Device`, or its name.

    Example:
        >>> x = tk.asarray(np.float32([1, 2]))
        >>> with tk.Stream("cpu") as stream:
        ...     y = kernels.add(x, x)
        >>> stream.sync()
        >>> y.numpy()
        array([2., 4.], dtype=float32)
    """

    def __init__(self, device: Device | str) -> None:
        self._device, self._is_closed = Device(device), False
        self._device._require()
        timelines.release_finished()
        self._latest = timelines.Timeline(self._device)

    @staticmethod
    def current() -> Stream | None:
        """The stream that launches in this thread go to, or None.

        Example:
            >>> with tk.Stream("cpu"):
            ...     tk.Stream.current()
            <stream on cpu>
        """
        return placement.get().stream

    @property
    def device(self) -> Device:
        """The device that runs its launches."""
        return self._device

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._is_closed

    def sync(self) -> None:
        """Waits for every launch so far. If one failed it raises that, and the stream works again.

        Example:
            >>> tk.Stream("cpu").sync()
        """
        self._latest.finish()

    def close(self) -> None:
        """Waits as `sync` does, and refuses any later launch.

        Example:
            >>> stream = tk.Stream("cpu")
            >>> stream.close()
            >>> stream.closed
            True
        """
        self._is_closed = True
        self.sync()

    def _settings(self) -> Settings:
        return {placement: Placement(self._device, self)}

    def __repr__(self) -> str:
        return f"<{'closed ' * self._is_closed}stream on {self._device}>"

    def __reduce__(self) -> NoReturn:
        raise BadTypeError("a stream cannot be pickled or copied: it belongs to one process")

    def _timeline(self) -> timelines.Timeline:
        """The timeline that the next launch joins."""
        if self._is_closed:
            raise DeviceError(f"this stream on {self._device} is closed, and takes no launch")
        if self._latest.is_retired:
            self._latest = timelines.Timeline(self._device)
        return self._latest


def check_stream(stream: object, device: Device | None) -> Stream:
    if not isinstance(stream, Stream):
        raise BadTypeError(f"`stream` must come from `Device.create_stream()`, but got {stream!r}")
    if device not in (None, stream.device):
        raise DeviceError(f"the stream belongs to {stream.device}, not to {device}")
    return stream


class Placement(NamedTuple):
    device: Device | None  # None for wherever the arrays are
    stream: Stream | None


_UNSET = Placement(None, None)
placement: ContextVar[Placement] = ContextVar("shark_tk device and stream", default=_UNSET)


def _parse(name: object) -> tuple[Backend, int]:
    if not isinstance(name, str):
        raise BadTypeError(
            f"a device is a tk.Device or a name such as 'vulkan:0', but got {name!r}"
        )
    match = re.fullmatch(r"([^:]+)(?::([0-9]{1,9}))?", name)
    if not match:
        raise BadValueError(f"a device is named as in 'cpu' or 'vulkan:0', but got {name!r}")
    kind, index = match.groups()
    if backend := REGISTRY.find(kind):
        return backend, int(index or 0)
    if problem := REGISTRY.problems().get(kind):
        raise DeviceError(f"the back end `{kind}` is broken. {problem}")
    raise BadValueError(
        f"unknown kind of device {kind!r}. Choose from {', '.join(REGISTRY.all())}, or install a "
        "plug-in that adds it (see docs/plugins.md)."
    )


class _Listing(NamedTuple):
    devices: list[DriverDevice]
    why: str = ""  # the reason, if there are no devices


@functools.cache
def _listing(backend: Backend) -> _Listing:
    load_runtime()
    from shark_tk.runtime.devices import hal

    try:
        return _Listing(hal.list_devices(backend))
    except DeviceError as error:
        return _Listing([], f" ({error})")
    except Exception as error:
        REGISTRY.report(backend.kind, error)
        return _Listing([], f" (its back end is broken. {type(error).__name__}: {error})")


def devices() -> list[Device]:
    """Every device that is present, with the CPU first.

    Example:
        >>> tk.devices()[0]
        Device('cpu')
    """
    return [device for kind in REGISTRY.all() for device in devices_of(kind)]


def devices_of(kind: str) -> list[Device]:
    return [Device(f"{kind}:{n}") for n in range(len(_listing(Device(kind)._backend).devices))]


def what_is_present() -> str:
    return f"Present: {', '.join(map(str, devices()))}."


def from_dlpack_device(name: str, device_type: int, index: int) -> Device:
    """Where another library's array lies. Raises unless that is a device that can use it."""
    if device_type == dlpack.DeviceType.CPU:
        return CPU
    where = f"`{name}` is on {dlpack.describe(device_type)}"
    plugins = "A plug-in can add a back end: see docs/plugins.md."
    backends, chosen = REGISTRY.for_dlpack(device_type), placement.get().device
    if not backends:
        raise DeviceError(f"{where}, which no back end handles. {plugins}")
    if chosen and chosen._backend in backends:
        backends = [chosen._backend]
    present = [x for x in backends if 0 <= index < len(_listing(x).devices)]
    if not present:
        absent = " or ".join(f"{x.kind}:{index}" for x in backends)
        raise DeviceError(f"{where}, but {absent} is not present. {what_is_present()} {plugins}")
    if len(present) > 1:
        raise DeviceError(
            f"{where}, which could be {' or '.join(x.kind for x in present)}. Say which, with "
            "`tk.gen.LaunchContext(device=...)`."
        )
    (backend,) = present
    if device_type in backend.host_dlpack_types:
        return CPU
    if not backend.has_addresses:
        raise DeviceError(
            f"{where}, where the {backend.kind} back end cannot use another library's memory. "
            f"Copy it to the host first. {plugins}"
        )
    return Device(f"{backend.kind}:{index}")


CPU = Device("cpu")
