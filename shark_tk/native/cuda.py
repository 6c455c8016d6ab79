"""Native code that queues a kernel on a CUDA stream, as `runtime.launch.cuda` does in Python."""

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

DRIVER_FUNCTIONS = "cuCtxPushCurrent_v2", "cuLaunchKernel", "cuCtxPopCurrent_v2"


@struct
class CudaLaunch(Struct):
    push_context: Word
    launch_kernel: Word
    pop_context: Word
    context: Word
    function: Word
    x: Word
    y: Word
    z: Word
    threads: Word
    shared_bytes: Word
    words: Word  # how many constants it takes
    queued: Word  # the address of the device's count of launches
    current_stream: Object  # gives the stream's handle


@struct
class CudaOperands(Struct):
    pointers: Annotated[Any, ctypes.c_int64 * (limits.BUFFERS + limits.OPERAND_WORDS)]
    popped: Word


@native
def enqueue_on_cuda(launch: CudaLaunch, addresses: int, count: int, constants: int) -> int:
    """Returns whether the kernel was queued."""
    handle, operands = abi.call_object(launch.current_stream, 0), on_stack(CudaOperands)
    stream = handle and abi.as_integer(handle)
    abi.decref(handle)
    if abi.pending_error():
        return 0
    for number in range(count):
        operands.pointers[number] = addresses + 8 * number
    for number in range(launch.words):
        operands.pointers[count + number] = constants + 4 * number
    thread = abi.release_gil()  # the driver blocks while its queue is full
    status = call(launch.push_context, launch.context)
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
        call(launch.pop_context, address(operands.popped))
    abi.acquire_gil(thread)
    increment_int32(launch.queued)
    return not status
