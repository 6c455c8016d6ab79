"""Native code that queues a kernel on a GPU's stream, as `runtime.launch.vendor` does in Python."""

import ctypes
from typing import Annotated, Any

from shark_tk import limits
from shark_tk.native import abi
from shark_tk.native.language import (
    Object,
    Struct,
    Word,
    address,
    call,
    increment_int32,
    native,
    on_stack,
    struct,
)


@struct
class VendorLaunch(Struct):
    get_current: Word
    set_current: Word
    launch_kernel: Word
    function: Word
    device: Word  # as `set_current` takes it
    x: Word
    y: Word
    z: Word
    threads: Word
    shared_bytes: Word
    words: Word  # how many constants it takes
    queued: Word  # the address of the device's count of launches
    current_stream: Object  # gives the stream's handle


@struct
class VendorOperands(Struct):
    pointers: Annotated[Any, ctypes.c_int64 * (limits.BUFFERS + limits.OPERAND_WORDS)]
    current: Word


@native
def enqueue_on_gpu(launch: VendorLaunch, addresses: int, count: int, constants: int) -> int:
    """Returns whether the kernel was queued."""
    handle, operands = abi.call_object(launch.current_stream, 0), on_stack(VendorOperands)
    stream = handle and abi.as_integer(handle)
    abi.decref(handle)
    if abi.pending_error():
        return 0
    for number in range(count):
        operands.pointers[number] = addresses + 8 * number
    for number in range(launch.words):
        operands.pointers[count + number] = constants + 4 * number
    thread = abi.release_gil()  # the driver blocks while its queue is full
    operands.current = 0  # HIP writes only half of it
    status = call(launch.get_current, address(operands.current))
    if not status and operands.current != launch.device:
        status = call(launch.set_current, launch.device)
    if not status:
        status = call(
            launch.launch_kernel,
            launch.function,
            launch.x,
            launch.y,
            launch.z,
            launch.threads,
            1,
            1,
            launch.shared_bytes,
            stream,
            address(operands.pointers),
            0,
        )
        if operands.current != launch.device:
            call(launch.set_current, operands.current)
    abi.acquire_gil(thread)
    increment_int32(launch.queued)
    return not status
