"""Native code for a repeat launch. It has no checks of its own, and raises no error.

It reduces a call to a key, which has all that Python's checks depend on. If Python has accepted
that key and left a `Repeat` for it, and its guards hold, the kernel runs. Anything else is a
*miss*: nothing has changed, and the caller takes the Python path.
"""

import ctypes
from typing import Annotated, Any

from shark_tk import limits
from shark_tk.native import abi
from shark_tk.native.language import (
    Object,
    Struct,
    Word,
    Words,
    address,
    exported,
    increment_int32,
    native,
    on_stack,
    round_to_f32,
    shared,
    struct,
)
from shark_tk.native.scheduler import Workload, run_grid
from shark_tk.native.vendor import VendorLaunch, enqueue_on_gpu
from shark_tk.runtime.launch.staging import REMEMBERED_DISTANCES

MAX_PARAMETERS = 62  # one bit of a word for each
_KEY_WORDS = 1024
_NUMPY_FLAGS = -1 - 0x4  # all but OWNDATA
INLINE_DIMS = 5  # the most that a tensor keeps in itself

# The kinds of parameter.
BUFFER, SCALAR, VALUE = range(3)
# How a scalar becomes its words. CONVERTED calls Python.
F32, F64, INTEGER, CONVERTED = range(4)


@struct
class DictGuard(Struct):
    """Holds if a dict has this very object under a key. A null `value` means no such key."""

    dictionary: Object
    key: Object
    value: Object


@struct
class CallGuard(Struct):
    """Holds if a call gives this very object."""

    function: Object
    arguments: Object
    value: Object


@struct
class GuardList(Struct):
    dicts: Annotated[Any, ctypes.POINTER(DictGuard)]
    dict_count: Word
    calls: Annotated[Any, ctypes.POINTER(CallGuard)]
    call_count: Word


@struct
class PassedParameter(Struct):
    kind: Word
    name: Object
    default: Object  # null if it has none


@struct
class RepeatTable(Struct):
    """One launcher's parameters and repeats."""

    parameters: Annotated[Any, ctypes.POINTER(PassedParameter)]
    count: Word
    # By the launch context's key, a dict that has the handle of a `Repeat` for each key. A handle
    # is a tuple of a struct's address and the struct.
    repeats: Object
    latest_keys: Object  # a list of one


@struct
class BufferSource(Struct):
    """Where one of the compiled code's buffers comes from."""

    parameter: Word  # unless it is allocated
    allocate: Object  # or null
    offset: Word  # in bytes, from the array's first element to the start of the binding
    itemsize: Word
    misalignment: Word  # the bits that must be clear in the address
    is_written_tensor: Word


@struct
class ScalarSource(Struct):
    parameter: Word
    encoding: Word
    word: Word  # its place among the 32-bit constants
    is_wide: Word
    least: Word
    greatest: Word
    convert: Object  # gives its bits, or raises


@struct
class OverlapTest(Struct):
    """Two buffers overlap if the distance between them is in an open range, and is not `safe`."""

    first: Word
    second: Word
    low: Word
    high: Word
    safe: Annotated[Any, ctypes.c_int64 * REMEMBERED_DISTANCES]  # there, two views interleave


@struct
class OperandWords(Struct):
    words: Annotated[Any, ctypes.c_int32 * limits.OPERAND_WORDS]


@struct
class Repeat(Struct):
    """All that is left to do for a launch that Python has checked."""

    constants: OperandWords  # with the workload filled in
    guards: GuardList
    is_current: Object  # it has the last word if a guard fails, since an equal value will do
    buffers: Annotated[Any, ctypes.POINTER(BufferSource)]
    buffer_count: Word
    results: Words  # positions among the buffers
    result_count: Word
    scalars: Annotated[Any, ctypes.POINTER(ScalarSource)]
    scalar_count: Word
    overlaps: Annotated[Any, ctypes.POINTER(OverlapTest)]
    overlap_count: Word
    owners: Object  # of the code, and of the objects whose addresses are in the key
    workload: Annotated[Any, ctypes.POINTER(Workload)]  # on the CPU
    vendor: VendorLaunch  # or else this, which has a function


@struct
class Interpreter(Struct):
    """The Python objects that a launch needs."""

    none: Object
    true: Object
    false: Object
    miss: Object
    exception: Object
    float_type: Object
    ndarray: Object
    integer_types: Object  # these two are sets
    number_types: Object
    # The context variables. The last two hold tuples.
    tracing: Object
    placement: Object
    context: Object
    context_key: Word  # the key's position in its tuple


@struct
class TensorOffsets(Struct):
    """Where a tensor's fields are, in bytes. `interop.torch.offsets` finds them."""

    implementation: Word  # in the Python object
    # These are in its TensorImpl.
    dispatch_keys: Word
    autograd: Word
    version_counter: Word
    rank: Word
    type: Word
    storage: Word
    first_element: Word
    version: Word  # in the counter
    # These are in its storage.
    data: Word
    is_guarded: Word  # a byte, which says that PyTorch has work to do before it gives the pointer


@struct
class TensorLibrary(Struct):
    """PyTorch, or nulls until its interop has been imported."""

    tensor: Object
    parameter: Object
    direct: GuardList  # these hold if nothing intercepts operators
    requires_grad: Object  # the attribute's name
    is_grad_enabled: Object
    offsets: TensorOffsets


@struct
class Arguments(Struct):
    """A call, as far as it has been read."""

    values: Annotated[Any, ctypes.c_int64 * MAX_PARAMETERS]
    has_tensor: Word
    length: Word
    key: Annotated[Any, ctypes.c_int64 * _KEY_WORDS]


@struct
class Bindings(Struct):
    arrays: Annotated[Any, ctypes.c_int64 * limits.BUFFERS]  # each is a reference of ours, or null
    addresses: Annotated[Any, ctypes.c_int64 * limits.BUFFERS]


@struct
class Cell(Struct):
    word: Word


python, torch = shared(Interpreter), shared(TensorLibrary)


@exported
def repeat_launch(handle: int, operands: Words, count: int) -> int:
    """The built-in `(args, kwargs)`, which gives the launch's result or a miss."""
    table, given = RepeatTable.from_address(target_of(handle)), on_stack(Arguments)
    state = variable_value(python.context)
    repeats = abi.dict_item(table.repeats, abi.tuple_item(state, python.context_key))
    if not repeats:
        return miss()
    abi.incref(repeats)  # a guard can run Python, and so let other threads run
    key, found = read_key(table, given, operands[0], operands[1]), 0
    if key:
        found = abi.dict_item(repeats, key)
        abi.incref(found)
    abi.decref(key)
    abi.decref(repeats)
    result = launch(Repeat.from_address(target_of(found)), given) if found else 0
    abi.decref(found)
    return result or miss()


@exported
def key_of_launch(handle: int, operands: Words, count: int) -> int:
    """The built-in `(args, kwargs)`, which gives the launch's key or a miss."""
    table = RepeatTable.from_address(target_of(handle))
    return read_key(table, on_stack(Arguments), operands[0], operands[1]) or miss()


@native
def miss() -> int:
    """An error is dropped, since the Python path meets it again. An interrupt is not."""
    if abi.pending_error():
        if not abi.error_matches(python.exception):
            return 0
        abi.clear_error()
    abi.incref(python.miss)
    return python.miss


@native
def target_of(handle: int) -> int:
    return abi.as_integer(abi.tuple_item(handle, 0))


@native
def variable_value(variable: int) -> int:
    """A borrowed reference. Each of our variables has a default, so this cannot fail."""
    value = on_stack(Cell)
    abi.context_value(variable, 0, address(value.word))
    abi.decref(value.word)
    return value.word


@native
def is_same(result: int, expected: int) -> int:
    """Compares a new reference, which may be null, and drops it."""
    abi.decref(result)
    return result == expected


@native
def guards_hold(guards: GuardList) -> int:
    for number in range(guards.dict_count):
        entry = guards.dicts[number]
        if abi.dict_item(entry.dictionary, entry.key) != entry.value:
            return 0
    for number in range(guards.call_count):
        guard = guards.calls[number]
        if not is_same(abi.call_object(guard.function, guard.arguments), guard.value):
            return 0
    return 1


# The key


@native
def read_key(table: RepeatTable, given: Arguments, args: int, kwargs: int) -> int:
    """New bytes, or null. The form of the call is in it, so Python has accepted that too."""
    placement = variable_value(python.placement)
    if variable_value(python.tracing) != python.none or abi.tuple_item(placement, 1) != python.none:
        return 0
    positional, unused, by_name = abi.tuple_size(args), abi.dict_size(kwargs), 0
    given.has_tensor, given.length = 0, 3
    for number in range(table.count):
        parameter = table.parameters[number]
        value = abi.tuple_item(args, number) if number < positional else 0
        if not value and unused:
            value = abi.dict_item(kwargs, parameter.name)
            if value:
                unused, by_name = unused - 1, by_name | 1 << number
        value = value or parameter.default
        given.values[number] = value
        if not value or given.length + 8 > _KEY_WORDS:
            return 0
        if parameter.kind == BUFFER and value != python.none:
            if not read_array(given, value):
                return 0
        elif parameter.kind != SCALAR and not read_value(given, value):
            return 0
    if unused:
        return 0
    given.key[0], given.key[1], given.key[2] = abi.tuple_item(placement, 0), positional, by_name
    return as_bytes(table, given.key, 8 * given.length)


@native
def as_bytes(table: RepeatTable, data: int, size: int) -> int:
    """The latest key again if it is equal, since its hash is known."""
    key = abi.list_item(table.latest_keys, 0)
    if abi.bytes_size(key) != size or abi.memcmp(abi.bytes_data(key), data, size):
        key = abi.new_bytes(data, size)
        if key:
            abi.set_list_item(table.latest_keys, 0, key)
    abi.incref(key)
    return key


@native
def append(given: Arguments, word: int) -> None:
    given.key[given.length] = word
    given.length += 1


@native
def read_value(given: Arguments, value: int) -> int:
    """A number is keyed by its value, and any other object by its address."""
    cls, word = abi.PyObject.from_address(value).type, value
    if cls == python.float_type:
        word = abi.as_double(value)
    elif abi.set_contains(python.integer_types, cls) > 0:
        word = abi.as_integer(value)
    append(given, cls)
    append(given, word)
    return not abi.pending_error()


@native
def read_array(given: Arguments, value: int) -> int:
    array = abi.NumpyArray.from_address(value)
    cls = array.header.type
    append(given, cls)
    if cls == python.ndarray:
        append(given, array.descr[0].identity)
        append(given, array.flags & _NUMPY_FLAGS)
        return read_dims(given, array.rank, array.shape, array.strides)
    if not is_tensor(value) or not (given.has_tensor or guards_hold(torch.direct)):
        return 0
    given.has_tensor, offsets = 1, torch.offsets
    if word_at(word_at(value + offsets.implementation) + offsets.autograd) and is_recorded(value):
        return 0
    inside = word_at(value + offsets.implementation)
    storage = word_at(inside + offsets.storage)
    if not storage or word_at(storage + offsets.is_guarded) & 0xFF:
        return 0
    append(given, word_at(inside + offsets.dispatch_keys))  # these tell a negated view, for one
    append(given, word_at(inside + offsets.type) & 0xFFFFFFFF)
    rank, shape = word_at(inside + offsets.rank), inside + offsets.rank + 8
    if rank <= INLINE_DIMS:
        return read_dims(given, rank, shape, shape + 8 * INLINE_DIMS)
    return read_dims(given, rank, word_at(shape), word_at(shape) + 8 * rank)


@native
def read_dims(given: Arguments, rank: int, shape: Words, strides: Words) -> int:
    if given.length + 2 * rank >= _KEY_WORDS:
        return 0
    append(given, rank)
    for axis in range(rank):
        append(given, shape[axis])
        append(given, strides[axis])
    return 1


@native
def is_tensor(value: int) -> int:
    cls = abi.PyObject.from_address(value).type
    return cls == torch.tensor or cls == torch.parameter


@native
def word_at(place: int) -> int:
    return Cell.from_address(place).word


@native
def is_recorded(tensor: int) -> int:
    """Whether autograd must see the launch."""
    if is_same(abi.get_attribute(tensor, torch.requires_grad), python.false):
        return 0
    return abi.pending_error() or not is_same(
        abi.call_object(torch.is_grad_enabled, 0), python.false
    )


@native
def call_with(function: int, argument: int) -> int:
    cell = on_stack(Cell)
    cell.word = argument
    return abi.call_with_array(function, address(cell.word), 1, 0)


# The launch


@native
def launch(repeat: Repeat, given: Arguments) -> int:
    """The result, or null."""
    if not guards_hold(repeat.guards) and (
        abi.pending_error() or not is_same(abi.call_object(repeat.is_current, 0), python.true)
    ):
        return 0
    constants, bound = on_stack(OperandWords), on_stack(Bindings)
    abi.memcpy(constants, repeat.constants, 4 * limits.OPERAND_WORDS)
    for number in range(repeat.scalar_count):
        scalar = repeat.scalars[number]
        if not encode_scalar(scalar, given.values[scalar.parameter], constants):
            return 0
    for number in range(repeat.buffer_count):
        bound.arrays[number] = 0
    result = bind(repeat, given, bound) and are_apart(repeat, bound) and results_of(repeat, bound)
    if result:
        note_writes(repeat, given)
        if not run(repeat, bound, address(constants.words)):
            abi.decref(result)
            result = 0
    for number in range(repeat.buffer_count):
        abi.decref(bound.arrays[number])
    return result


@native
def run(repeat: Repeat, bound: Bindings, constants: int) -> int:
    if repeat.vendor.function:
        return enqueue_on_gpu(
            repeat.vendor, address(bound.addresses), repeat.buffer_count, constants
        )
    thread = abi.release_gil()
    has_run = run_grid(repeat.workload[0], bound.addresses, constants)
    abi.acquire_gil(thread)
    return has_run


@native
def encode_scalar(scalar: ScalarSource, value: int, constants: OperandWords) -> int:
    if abi.set_contains(python.number_types, abi.PyObject.from_address(value).type) <= 0:
        return 0
    if scalar.encoding == CONVERTED:
        converted = call_with(scalar.convert, value)
        bits = converted and abi.as_integer(converted)
        abi.decref(converted)
    elif scalar.encoding == INTEGER:
        bits = abi.as_integer(value)
        if bits < scalar.least or bits > scalar.greatest:
            return 0
    else:
        bits = abi.as_double(value)
        if scalar.encoding == F32:
            bits = round_to_f32(bits)
    constants.words[scalar.word] = bits
    if scalar.is_wide:
        constants.words[scalar.word + 1] = bits >> 32
    return not abi.pending_error()


@native
def bind(repeat: Repeat, given: Arguments, bound: Bindings) -> int:
    """Finds each buffer's address, allocating it if it is not passed."""
    for number in range(repeat.buffer_count):
        buffer = repeat.buffers[number]
        if buffer.allocate:
            bound.arrays[number] = abi.call_object(buffer.allocate, 0)
        array = bound.arrays[number] if buffer.allocate else given.values[buffer.parameter]
        data = array and data_of(array, buffer.itemsize)
        if not data or data & buffer.misalignment:
            return 0
        bound.addresses[number] = data + buffer.offset
    return 1


@native
def data_of(value: int, itemsize: int) -> int:
    """The address of an array's first element, or null."""
    array, offsets = abi.NumpyArray.from_address(value), torch.offsets
    if array.header.type == python.ndarray:
        return array.data
    if not is_tensor(value):
        return 0
    inside = word_at(value + offsets.implementation)
    data = word_at(word_at(inside + offsets.storage) + offsets.data)
    return data and data + itemsize * word_at(inside + offsets.first_element)


@native
def note_writes(repeat: Repeat, given: Arguments) -> None:
    """Autograd then refuses a saved tensor that the kernel overwrites."""
    for number in range(repeat.buffer_count):
        buffer, offsets = repeat.buffers[number], torch.offsets
        if buffer.is_written_tensor:
            inside = word_at(given.values[buffer.parameter] + offsets.implementation)
            counter = word_at(inside + offsets.version_counter)
            if counter:  # a tensor from inference mode has none
                increment_int32(counter + offsets.version)


@native
def are_apart(repeat: Repeat, bound: Bindings) -> int:
    for number in range(repeat.overlap_count):
        test = repeat.overlaps[number]
        distance = bound.addresses[test.first] - bound.addresses[test.second]
        if test.low < distance and distance < test.high:
            is_safe = 0
            for known in range(REMEMBERED_DISTANCES):
                is_safe |= distance == test.safe[known]
            if not is_safe:
                return 0
    return 1


@native
def results_of(repeat: Repeat, bound: Bindings) -> int:
    """None, an array or a tuple of them. It is made first, so that nothing fails after the run."""
    if repeat.result_count < 2:
        result = bound.arrays[repeat.results[0]] if repeat.result_count else python.none
        abi.incref(result)
        return result
    result = abi.new_tuple(repeat.result_count)
    for number in range(repeat.result_count if result else 0):
        abi.incref(bound.arrays[repeat.results[number]])
        abi.set_tuple_item(result, number, bound.arrays[repeat.results[number]])
    return result
