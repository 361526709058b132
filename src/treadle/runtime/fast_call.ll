; The fast path for calling a kernel from Python, on arrays that need no conversion.
; It reads NumPy's own fields, and asks PyTorch through DLPack's C exchange API, because asking
; Python costs more than a small kernel.

; fast_call.py fills these in.
%Detail = type [64 x i64]  ; DETAIL_WORDS, in ir/stmt.py
; The fields of `_Libraries`.
%Libraries = type [14 x ptr]
; The kernel, configure, the libraries, the count, whether Python has ruled out overlaps, and the
; type of device. For CUDA the kernel is a CALLER of cuda_launch_code.py.
%Header = type { ptr, ptr, ptr, i64, i64, i64 }
; NumPy's scalar type, item size, DLPack dtype, role, unit stride, a scalar's lanes, and the type of
; device that holds the data.
; The role is 0 for an input, 1 for an output and 2 for a scalar. The unit stride is a dimension,
; -1 for none, or -2 if the array must be compact.
%Expected = type { ptr, i64, i32, i32, i32, i32, i64 }
%Table = type { %Header, [0 x %Expected] }

; CPython's and NumPy's layouts. %Head, which ends with the object's type, is defined for us.
%Array = type { %Head, ptr, i32, ptr, ptr, ptr, ptr, i32 }
%Descr = type { %Head, ptr, i8, i8, i8 }               ; scalar type, kind, letter, byte order
%Wrapper = type { %Head, ptr }                         ; treadle.nd.NDArray and its first slot
%DLTensor = type { ptr, i32, i32, i32, i32, ptr, ptr, i64 }
%Span = type { i64, i64, i1 }                          ; first byte, one past the last, is written
%Room = type [64 x i64]                                ; an array's strides, or a scalar's value

@failure_format = private constant [3 x i8] c"iN\00"
@_Py_NoneStruct = external global i8
@_Py_FalseStruct = external global i8
@PyBool_Type = external global i8
@PyFloat_Type = external global i8
@PyLong_Type = external global i8
@PyUnicode_Type = external global i8

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare void @PyErr_Clear()
declare ptr @PyErr_Occurred()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare ptr @PyTuple_Pack(i64, ...)
declare ptr @Py_BuildValue(ptr, ...)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

define private ptr @type_of(ptr %object) {
  %type.at = getelementptr %Head, ptr %object, i64 0, i32 1
  %type = load ptr, ptr %type.at
  ret ptr %type
}

define private ptr @library(ptr %libraries, i64 %field) {
  %at = getelementptr ptr, ptr %libraries, i64 %field
  %value = load ptr, ptr %at
  ret ptr %value
}

define private i1 @has_type(ptr %object, ptr %libraries, i64 %field) {
  %type = call ptr @type_of(ptr %object)
  %wanted = call ptr @library(ptr %libraries, i64 %field)
  %same = icmp eq ptr %type, %wanted
  ret i1 %same
}

; Volatile keeps the short loops over dimensions from being vectorized.
define private i64 @word(ptr %words, i32 %position) {
  %at = getelementptr i64, ptr %words, i32 %position
  %value = load volatile i64, ptr %at
  ret i64 %value
}

; The NumPy array inside one of our arrays, or else the object itself.
define private ptr @unwrap(ptr %object, ptr %libraries) {
  %is_wrapper = call i1 @has_type(ptr %object, ptr %libraries, i64 1)
  br i1 %is_wrapper, label %open, label %keep

open:
  %inner.at = getelementptr %Wrapper, ptr %object, i64 0, i32 1
  %inner = load ptr, ptr %inner.at
  ret ptr %inner

keep:
  ret ptr %object
}

; Whether it is PyTorch's Tensor or Parameter itself. A subclass may mean anything.
define private i1 @is_tensor(ptr %object, ptr %libraries) {
  %is_plain = call i1 @has_type(ptr %object, ptr %libraries, i64 3)
  %is_parameter = call i1 @has_type(ptr %object, ptr %libraries, i64 4)
  %either = or i1 %is_plain, %is_parameter
  ret i1 %either
}

; Whether a call gave False. It drops the result, or the exception.
define private i1 @gave_false(ptr %result) {
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %clear, label %compare

clear:
  call void @PyErr_Clear()
  ret i1 false

compare:
  %is_false = icmp eq ptr %result, @_Py_FalseStruct
  call void @Py_DecRef(ptr %result)
  ret i1 %is_false
}

; Describes a PyTorch tensor, if it is strided memory.
define private i1 @read_tensor(ptr %object, ptr %libraries, ptr %tensor) {
  %from_object = call ptr @library(ptr %libraries, i64 5)
  %status = call i32 %from_object(ptr %object, ptr %tensor)
  %has_raised = icmp ne i32 %status, 0
  br i1 %has_raised, label %clear, label %check

clear:
  call void @PyErr_Clear()
  ret i1 false

check:
  %read = load %DLTensor, ptr %tensor
  %data = extractvalue %DLTensor %read, 0
  %rank = extractvalue %DLTensor %read, 3
  %strides = extractvalue %DLTensor %read, 6
  %offset = extractvalue %DLTensor %read, 7
  %first = getelementptr i8, ptr %data, i64 %offset
  store ptr %first, ptr %tensor
  %has_data = icmp ne ptr %data, null
  %has_strides = icmp ne ptr %strides, null
  %is_low = icmp ule i32 %rank, 64
  %is_whole = and i1 %has_strides, %is_low
  %is_usable = and i1 %has_data, %is_whole
  ; A slice of a freed or virtual storage has its offset as its address. No offset reaches 2**40.
  %address = ptrtoint ptr %first to i64
  %is_small = icmp ult i64 %address, u0x10000000000
  %is_doubtful = and i1 %is_usable, %is_small
  br i1 %is_doubtful, label %ask, label %done

ask:
  %storage_offset = call ptr @library(ptr %libraries, i64 10)
  %answer = call ptr @PyObject_CallOneArg(ptr %storage_offset, ptr %object)
  %has_failed = icmp eq ptr %answer, null
  br i1 %has_failed, label %clear, label %compare

compare:
  %elements = call i64 @PyLong_AsLongLong(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  %dtype = extractvalue %DLTensor %read, 4
  %bytes.low = lshr i32 %dtype, 11
  %bytes.narrow = and i32 %bytes.low, 31
  %bytes = zext i32 %bytes.narrow to i64
  %skipped = mul i64 %elements, %bytes
  %has_memory = icmp ne i64 %address, %skipped
  ret i1 %has_memory

done:
  ret i1 %is_usable
}

; Describes one of our arrays on a device, if it has its memory to itself.
define private i1 @read_device_array(ptr %object, ptr %libraries, ptr %tensor) {
  %is_ours = call i1 @has_type(ptr %object, ptr %libraries, i64 11)
  br i1 %is_ours, label %ask, label %refuse

ask:
  %name = call ptr @library(ptr %libraries, i64 12)
  %own = call ptr @PyObject_GetAttr(ptr %object, ptr %name)
  %has_raised = icmp eq ptr %own, null
  br i1 %has_raised, label %clear, label %inspect

inspect:
  ; The array keeps it alive.
  call void @Py_DecRef(ptr %own)
  %is_none = icmp eq ptr %own, @_Py_NoneStruct
  br i1 %is_none, label %refuse, label %copy

copy:
  %bytes = call ptr @PyBytes_AsString(ptr %own)
  %read = load %DLTensor, ptr %bytes
  store %DLTensor %read, ptr %tensor
  %rank = extractvalue %DLTensor %read, 3
  %is_low = icmp ule i32 %rank, 64
  ret i1 %is_low

clear:
  call void @PyErr_Clear()
  br label %refuse

refuse:
  ret i1 false
}

; Whether a tensor's memory holds its values, and autograd need not see what is done with them.
define private i1 @is_plain_tensor(ptr %object, ptr %libraries) {
  %is_neg = call ptr @library(ptr %libraries, i64 7)
  %negated = call ptr @PyObject_CallOneArg(ptr %is_neg, ptr %object)
  %is_direct = call i1 @gave_false(ptr %negated)
  br i1 %is_direct, label %gradient, label %refuse

gradient:
  %name = call ptr @library(ptr %libraries, i64 6)
  %requires = call ptr @PyObject_GetAttr(ptr %object, ptr %name)
  %is_detached = call i1 @gave_false(ptr %requires)
  br i1 %is_detached, label %accept, label %mode

mode:
  %is_grad_enabled = call ptr @library(ptr %libraries, i64 8)
  %enabled = call ptr @PyObject_CallNoArgs(ptr %is_grad_enabled)
  %is_off = call i1 @gave_false(ptr %enabled)
  ret i1 %is_off

accept:
  ret i1 true

refuse:
  ret i1 false
}

; The scalar type of a NumPy array, or null if its bytes are swapped.
define private ptr @element_type(ptr %array) {
  %descr.at = getelementptr %Array, ptr %array, i64 0, i32 6
  %descr = load ptr, ptr %descr.at
  %read = load %Descr, ptr %descr
  %type = extractvalue %Descr %read, 1
  %order = extractvalue %Descr %read, 4
  %is_swapped = icmp eq i8 %order, SWAPPED_ORDER
  %result = select i1 %is_swapped, ptr null, ptr %type
  ret ptr %result
}

; Describes a NumPy array, but for its dtype, and with its strides in bytes.
define private void @read_array(ptr %object, ptr %tensor) {
  %array = load %Array, ptr %object
  %data = extractvalue %Array %array, 1
  %rank = extractvalue %Array %array, 2
  %shape = extractvalue %Array %array, 3
  %strides = extractvalue %Array %array, 4
  %with_data = insertvalue %DLTensor { ptr null, i32 1, i32 0, i32 0, i32 0, ptr null, ptr null, i64 0 }, ptr %data, 0
  %with_rank = insertvalue %DLTensor %with_data, i32 %rank, 3
  %with_shape = insertvalue %DLTensor %with_rank, ptr %shape, 5
  %described = insertvalue %DLTensor %with_shape, ptr %strides, 6
  store %DLTensor %described, ptr %tensor
  ret void
}

; Whether each stride steps past all the smaller ones, so that no two elements share memory.
define private i1 @is_nested(ptr %shape, ptr %strides, i32 %rank) {
entry:
  br label %each

each:
  %own = phi i32 [ 0, %entry ], [ %own.next, %judge ]
  %more = icmp slt i32 %own, %rank
  br i1 %more, label %start, label %done

start:
  %size = call i64 @word(ptr %shape, i32 %own)
  %signed = call i64 @word(ptr %strides, i32 %own)
  %stride = call i64 @llvm.abs.i64(i64 %signed, i1 false)
  br label %others

others:
  %other = phi i32 [ 0, %start ], [ %other.next, %others ]
  %reach = phi i64 [ 0, %start ], [ %reach.next, %others ]
  %other.size = call i64 @word(ptr %shape, i32 %other)
  %other.signed = call i64 @word(ptr %strides, i32 %other)
  %other.stride = call i64 @llvm.abs.i64(i64 %other.signed, i1 false)
  %last = sub i64 %other.size, 1
  %length = mul i64 %last, %other.stride
  %is_smaller = icmp sle i64 %other.stride, %stride
  %is_other = icmp ne i32 %other, %own
  %counts = and i1 %is_smaller, %is_other
  %added = select i1 %counts, i64 %length, i64 0
  %reach.next = add i64 %reach, %added
  %other.next = add i32 %other, 1
  %goes_on = icmp slt i32 %other.next, %rank
  br i1 %goes_on, label %others, label %judge

judge:
  %is_single = icmp sle i64 %size, 1
  %is_clear = icmp sgt i64 %stride, %reach.next
  %is_fine = or i1 %is_single, %is_clear
  %own.next = add i32 %own, 1
  br i1 %is_fine, label %each, label %done

done:
  %result = xor i1 %more, true
  ret i1 %result
}

; Puts the strides of `tensor`, which count units of 2**shift, in `room` as elements, and its bytes
; in `span`. Says whether the kernel takes that layout.
define private i1 @lay_out(ptr %tensor, i64 %shift, %Expected %want, i1 %is_trusted, ptr %room, ptr %span) {
entry:
  %item_size = extractvalue %Expected %want, 1
  %role = extractvalue %Expected %want, 3
  %unit = extractvalue %Expected %want, 4
  %is_written = icmp eq i32 %role, 1
  %wants_compact = icmp eq i32 %unit, -2
  %read = load %DLTensor, ptr %tensor
  %data = extractvalue %DLTensor %read, 0
  %rank = extractvalue %DLTensor %read, 3
  %shape = extractvalue %DLTensor %read, 5
  %strides = extractvalue %DLTensor %read, 6
  br label %test

test:
  %left = phi i32 [ %rank, %entry ], [ %dimension, %measure ]
  %count = phi i64 [ 1, %entry ], [ %count.next, %measure ]
  %low = phi i64 [ 0, %entry ], [ %low.next, %measure ]
  %high = phi i64 [ 1, %entry ], [ %high.next, %measure ]
  %fits = phi i1 [ true, %entry ], [ %fits.next, %measure ]
  %more = icmp sgt i32 %left, 0
  br i1 %more, label %measure, label %finish

measure:
  %dimension = sub i32 %left, 1
  %size = call i64 @word(ptr %shape, i32 %dimension)
  %given = call i64 @word(ptr %strides, i32 %dimension)
  %stride = ashr i64 %given, %shift
  %slot = getelementptr i64, ptr %room, i32 %dimension
  store i64 %stride, ptr %slot
  %is_unit = icmp eq i32 %dimension, %unit
  %free = select i1 %is_unit, i64 1, i64 %stride
  %wanted = select i1 %wants_compact, i64 %count, i64 %free
  %wanted.given = shl i64 %wanted, %shift
  %is_wanted = icmp eq i64 %given, %wanted.given
  %is_single = icmp sle i64 %size, 1
  %is_fine = or i1 %is_wanted, %is_single
  %fits.next = and i1 %fits, %is_fine
  %last = sub i64 %size, 1
  %length = mul i64 %last, %stride
  %down = call i64 @llvm.smin.i64(i64 %length, i64 0)
  %up = call i64 @llvm.smax.i64(i64 %length, i64 0)
  %low.next = add i64 %low, %down
  %high.next = add i64 %high, %up
  %count.next = mul i64 %count, %size
  br label %test

finish:
  %strides.at = getelementptr %DLTensor, ptr %tensor, i64 0, i32 6
  store ptr %room, ptr %strides.at
  %is_empty = icmp eq i64 %count, 0
  %address = ptrtoint ptr %data to i64
  %before = mul i64 %low, %item_size
  %after = mul i64 %high, %item_size
  %first = add i64 %address, %before
  %past = add i64 %address, %after
  %end = select i1 %is_empty, i64 %first, i64 %past
  %with_first = insertvalue %Span undef, i64 %first, 0
  %with_end = insertvalue %Span %with_first, i64 %end, 1
  %measured = insertvalue %Span %with_end, i1 %is_written, 2
  store %Span %measured, ptr %span
  %is_taken = or i1 %fits, %is_empty
  %is_simple = or i1 %wants_compact, %is_empty
  %is_known = or i1 %is_simple, %is_trusted
  %is_doubtful = select i1 %is_known, i1 false, i1 %is_written
  %needs_test = and i1 %is_taken, %is_doubtful
  br i1 %needs_test, label %nested, label %done

nested:
  %is_apart = call i1 @is_nested(ptr %shape, ptr %room, i32 %rank)
  ret i1 %is_apart

done:
  ret i1 %is_taken
}

; Describes a Python float or int, if the scalar's dtype is a common one that holds it.
define private i1 @describe_number(ptr %object, i32 %dtype, ptr %tensor, ptr %room, ptr %span) {
entry:
  %overflow.at = alloca i32
  store %DLTensor { ptr null, i32 1, i32 0, i32 0, i32 0, ptr null, ptr null, i64 0 }, ptr %tensor
  store ptr %room, ptr %tensor
  store %Span zeroinitializer, ptr %span
  %type = call ptr @type_of(ptr %object)
  %is_float = icmp eq ptr %type, @PyFloat_Type
  br i1 %is_float, label %float, label %other

float:
  %real = call double @PyFloat_AsDouble(ptr %object)
  switch i32 %dtype, label %refuse [ i32 u0x12002, label %float32  i32 u0x14002, label %float64 ]

float32:
  %narrow = fptrunc double %real to float
  store float %narrow, ptr %room
  ret i1 true

float64:
  store double %real, ptr %room
  ret i1 true

other:
  %is_int = icmp eq ptr %type, @PyLong_Type
  br i1 %is_int, label %int, label %refuse

int:
  %whole = call i64 @PyLong_AsLongLongAndOverflow(ptr %object, ptr %overflow.at)
  %overflow = load i32, ptr %overflow.at
  %fits = icmp eq i32 %overflow, 0
  switch i32 %dtype, label %refuse [ i32 u0x12000, label %int32  i32 u0x14000, label %int64 ]

int32:
  %short = trunc i64 %whole to i32
  store i32 %short, ptr %room
  %back = sext i32 %short to i64
  %is_exact = icmp eq i64 %back, %whole
  %fits_32 = and i1 %fits, %is_exact
  ret i1 %fits_32

int64:
  store i64 %whole, ptr %room
  ret i1 %fits

refuse:
  ret i1 false
}

; Whether it is on the right type of device. A GPU also needs its elements aligned.
define private i1 @is_placed(ptr %tensor, %Expected %want) {
  %item_size = extractvalue %Expected %want, 1
  %want.device.wide = extractvalue %Expected %want, 6
  %want.device = trunc i64 %want.device.wide to i32
  %read = load %DLTensor, ptr %tensor
  %data = extractvalue %DLTensor %read, 0
  %device = extractvalue %DLTensor %read, 1
  %same_device = icmp eq i32 %device, %want.device
  %address = ptrtoint ptr %data to i64
  %mask = sub i64 %item_size, 1
  %excess = and i64 %address, %mask
  %is_aligned = icmp eq i64 %excess, 0
  %on_cpu = icmp eq i32 %device, 1
  %is_reachable = or i1 %is_aligned, %on_cpu
  %result = and i1 %same_device, %is_reachable
  ret i1 %result
}

; Describes `object` in `tensor` and `span`, if it is just what is expected.
define private i1 @describe(ptr %object, ptr %libraries, ptr %expected, i1 %is_trusted, ptr %tensor, ptr %room, ptr %span) {
entry:
  %want = load %Expected, ptr %expected
  %want.type = extractvalue %Expected %want, 0
  %item_size = extractvalue %Expected %want, 1
  %want.dtype = extractvalue %Expected %want, 2
  %role = extractvalue %Expected %want, 3
  %lanes = extractvalue %Expected %want, 5
  %is_scalar = icmp eq i32 %role, 2
  %is_vector = icmp sgt i32 %lanes, 1
  %is_array = call i1 @has_type(ptr %object, ptr %libraries, i64 0)
  br i1 %is_array, label %array, label %other

array:
  call void @read_array(ptr %object, ptr %tensor)
  %type = call ptr @element_type(ptr %object)
  %same_type = icmp eq ptr %type, %want.type
  %flags.at = getelementptr %Array, ptr %object, i64 0, i32 7
  %flags = load i32, ptr %flags.at
  %writeable = and i32 %flags, 1024
  %is_writeable = icmp ne i32 %writeable, 0
  %is_read = icmp ne i32 %role, 1
  %is_allowed = or i1 %is_writeable, %is_read
  %array_fits = and i1 %same_type, %is_allowed
  %log_size = call i64 @llvm.cttz.i64(i64 %item_size, i1 false)
  br i1 %array_fits, label %measure, label %refuse

other:
  br i1 %is_scalar, label %number, label %foreign

number:
  %number_dtype = select i1 %is_vector, i32 0, i32 %want.dtype
  %is_number = call i1 @describe_number(ptr %object, i32 %number_dtype, ptr %tensor, ptr %room, ptr %span)
  ret i1 %is_number

foreign:
  %is_tensor = call i1 @is_tensor(ptr %object, ptr %libraries)
  br i1 %is_tensor, label %ask, label %ours

ours:
  %is_ours = call i1 @read_device_array(ptr %object, ptr %libraries, ptr %tensor)
  br i1 %is_ours, label %compare, label %refuse

ask:
  %is_plain = call i1 @is_plain_tensor(ptr %object, ptr %libraries)
  br i1 %is_plain, label %export, label %refuse

export:
  %is_usable = call i1 @read_tensor(ptr %object, ptr %libraries, ptr %tensor)
  br i1 %is_usable, label %compare, label %refuse

compare:
  %dtype.at = getelementptr %DLTensor, ptr %tensor, i64 0, i32 4
  %dtype = load i32, ptr %dtype.at
  %same_dtype = icmp eq i32 %dtype, %want.dtype
  br i1 %same_dtype, label %measure, label %refuse

measure:
  %shift = phi i64 [ %log_size, %array ], [ 0, %compare ]
  %is_laid_out = call i1 @lay_out(ptr %tensor, i64 %shift, %Expected %want, i1 %is_trusted, ptr %room, ptr %span)
  %is_placed = call i1 @is_placed(ptr %tensor, %Expected %want)
  %is_taken = and i1 %is_laid_out, %is_placed
  br i1 %is_scalar, label %scalar, label %accept

scalar:
  ; An array stands for a scalar if it has rank 0, or is just the lanes of a vector.
  %rank.at = getelementptr %DLTensor, ptr %tensor, i64 0, i32 3
  %rank = load i32, ptr %rank.at
  %want.rank = zext i1 %is_vector to i32
  %same_rank = icmp eq i32 %rank, %want.rank
  %measured = load %Span, ptr %span
  %first = extractvalue %Span %measured, 0
  %end = extractvalue %Span %measured, 1
  %bytes = sub i64 %end, %first
  %wide_lanes = zext i32 %lanes to i64
  %want.bytes = mul i64 %wide_lanes, %item_size
  %same_bytes = icmp eq i64 %bytes, %want.bytes
  %same_shape = and i1 %same_rank, %same_bytes
  %is_one_value = and i1 %same_shape, %is_taken
  ret i1 %is_one_value

accept:
  ret i1 %is_taken

refuse:
  ret i1 false
}

; Whether span `position` shares a byte with an earlier one, and either is written.
define private i1 @collides(ptr %spans, i64 %position) {
entry:
  %own.at = getelementptr %Span, ptr %spans, i64 %position
  %own = load %Span, ptr %own.at
  %own.first = extractvalue %Span %own, 0
  %own.end = extractvalue %Span %own, 1
  %own.written = extractvalue %Span %own, 2
  br label %test

test:
  %earlier = phi i64 [ 0, %entry ], [ %next, %compare ]
  %more = icmp slt i64 %earlier, %position
  br i1 %more, label %compare, label %done

compare:
  %other.at = getelementptr %Span, ptr %spans, i64 %earlier
  %other = load %Span, ptr %other.at
  %other.first = extractvalue %Span %other, 0
  %other.end = extractvalue %Span %other, 1
  %other.written = extractvalue %Span %other, 2
  %first = call i64 @llvm.umax.i64(i64 %own.first, i64 %other.first)
  %end = call i64 @llvm.umin.i64(i64 %own.end, i64 %other.end)
  %overlap = icmp ult i64 %first, %end
  %written = or i1 %own.written, %other.written
  %collision = and i1 %overlap, %written
  %next = add i64 %earlier, 1
  br i1 %collision, label %done, label %test

done:
  ret i1 %more
}

; Tells autograd that an output has changed, if it may be a PyTorch tensor's memory. Says whether
; that raised.
define private i1 @mark_written(ptr %object, ptr %libraries) {
entry:
  %is_tensor = call i1 @is_tensor(ptr %object, ptr %libraries)
  br i1 %is_tensor, label %pack, label %other

other:
  %is_on_device = call i1 @has_type(ptr %object, ptr %libraries, i64 11)
  br i1 %is_on_device, label %done, label %climb

pack:
  %tensors = call ptr (i64, ...) @PyTuple_Pack(i64 1, ptr %object)
  %has_failed = icmp eq ptr %tensors, null
  br i1 %has_failed, label %fail, label %increment

increment:
  %increment_version = call ptr @library(ptr %libraries, i64 9)
  %incremented = call ptr @PyObject_CallOneArg(ptr %increment_version, ptr %tensors)
  call void @Py_DecRef(ptr %tensors)
  br label %finish

climb:
  %view = phi ptr [ %object, %other ], [ %base, %inspect ]
  %base.at = getelementptr %Array, ptr %view, i64 0, i32 5
  %base = load ptr, ptr %base.at
  %is_numpys = icmp eq ptr %base, null
  br i1 %is_numpys, label %done, label %inspect

inspect:
  %is_array = call i1 @has_type(ptr %base, ptr %libraries, i64 0)
  br i1 %is_array, label %climb, label %lent

lent:
  %mark = call ptr @library(ptr %libraries, i64 2)
  %marked = call ptr @PyObject_CallOneArg(ptr %mark, ptr %base)
  br label %finish

finish:
  %result = phi ptr [ %incremented, %increment ], [ %marked, %lent ]
  call void @Py_DecRef(ptr %result)
  %has_raised = icmp eq ptr %result, null
  ret i1 %has_raised

done:
  ret i1 false

fail:
  ret i1 true
}

define private ptr @argument(ptr %objects, i64 %position, ptr %libraries) {
  %at = getelementptr ptr, ptr %objects, i64 %position
  %given = load ptr, ptr %at
  %object = call ptr @unwrap(ptr %given, ptr %libraries)
  ret ptr %object
}

; Runs host code if the arrays are all on one GPU, and tells it whose they are: 1 for PyTorch's, and
; 2 for ours.
define private i32 @launch(ptr %caller, ptr %objects, i64 %count, ptr %libraries, ptr %tensors, ptr %detail) {
entry:
  br label %test

test:
  %position = phi i64 [ 0, %entry ], [ %next, %read ], [ %next, %array ]
  %gpu = phi i32 [ -1, %entry ], [ %gpu, %read ], [ %own, %array ]
  %kinds = phi i32 [ 0, %entry ], [ %kinds, %read ], [ %kinds.next, %array ]
  %more = icmp slt i64 %position, %count
  br i1 %more, label %read, label %run

read:
  %next = add i64 %position, 1
  %tensor.at = getelementptr %DLTensor, ptr %tensors, i64 %position
  %tensor = load %DLTensor, ptr %tensor.at
  %device = extractvalue %DLTensor %tensor, 1
  %is_scalar = icmp eq i32 %device, 1
  br i1 %is_scalar, label %test, label %array

array:
  %object = call ptr @argument(ptr %objects, i64 %position, ptr %libraries)
  %is_tensor = call i1 @is_tensor(ptr %object, ptr %libraries)
  %kind = select i1 %is_tensor, i32 1, i32 2
  %kinds.next = or i32 %kinds, %kind
  %own = extractvalue %DLTensor %tensor, 2
  %is_first = icmp eq i32 %kinds, 0
  %is_same = icmp eq i32 %own, %gpu
  %fits = or i1 %is_first, %is_same
  br i1 %fits, label %test, label %decline

run:
  %call = load ptr, ptr %caller
  %status = call i32 %call(ptr %caller, ptr %tensors, i32 %gpu, i32 %kinds, ptr %detail)
  ret i32 %status

decline:
  ret i32 -1
}

define private ptr @none() {
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
}

; A METH_FASTCALL function whose `self` is the table, as bytes.
; Returns None, or (status, detail): -1 if the arguments need Python's help, -2 if the pool's
; setting is bad, -3 if the CUDA driver has failed, or else the kernel's own status.
define ptr @treadle_fast_call(ptr %self, ptr %objects, i64 %count) {
entry:
  %detail.at = alloca %Detail
  store [2 x i64] zeroinitializer, ptr %detail.at
  %table = call ptr @PyBytes_AsString(ptr %self)
  %header = load %Header, ptr %table
  %kernel = extractvalue %Header %header, 0
  %configure = extractvalue %Header %header, 1
  %libraries = extractvalue %Header %header, 2
  %want.count = extractvalue %Header %header, 3
  %trust = extractvalue %Header %header, 4
  %is_trusted = icmp ne i64 %trust, 0
  %right_count = icmp eq i64 %count, %want.count
  br i1 %right_count, label %reserve, label %fail

reserve:
  %tensors = alloca %DLTensor, i64 %count
  %spans = alloca %Span, i64 %count
  %rooms = alloca %Room, i64 %count
  br label %test

test:
  %position = phi i64 [ 0, %reserve ], [ %next, %advance ]
  %more = icmp slt i64 %position, %count
  br i1 %more, label %read, label %ready

read:
  %object = call ptr @argument(ptr %objects, i64 %position, ptr %libraries)
  %expected = getelementptr %Table, ptr %table, i64 0, i32 1, i64 %position
  %tensor = getelementptr %DLTensor, ptr %tensors, i64 %position
  %room = getelementptr %Room, ptr %rooms, i64 %position
  %span = getelementptr %Span, ptr %spans, i64 %position
  %plain = call i1 @describe(ptr %object, ptr %libraries, ptr %expected, i1 %is_trusted, ptr %tensor, ptr %room, ptr %span)
  br i1 %plain, label %described, label %fail

described:
  br i1 %is_trusted, label %advance, label %separate

separate:
  %collision = call i1 @collides(ptr %spans, i64 %position)
  br i1 %collision, label %fail, label %advance

advance:
  %next = add i64 %position, 1
  br label %test

ready:
  %device = extractvalue %Header %header, 5
  %on_cpu = icmp eq i64 %device, 1
  br i1 %on_cpu, label %cpu, label %gpu

gpu:
  %launched = call i32 @launch(ptr %kernel, ptr %objects, i64 %count, ptr %libraries, ptr %tensors, ptr %detail.at)
  %exception = call ptr @PyErr_Occurred()
  %is_raising = icmp ne ptr %exception, null
  br i1 %is_raising, label %raise, label %ended

cpu:
  %is_serial = icmp eq ptr %configure, null
  br i1 %is_serial, label %run, label %pool

pool:
  ; Under the GIL, so that no Python thread changes the environment while it is read.
  %setting = call i32 %configure()
  %configured = icmp eq i32 %setting, 0
  br i1 %configured, label %run, label %fail

run:
  %thread = call ptr @PyEval_SaveThread()
  %ran = call i32 %kernel(ptr %tensors, ptr %detail.at)
  call void @PyEval_RestoreThread(ptr %thread)
  br label %ended

ended:
  %result = phi i32 [ %ran, %run ], [ %launched, %gpu ]
  %succeeded = icmp eq i32 %result, 0
  br i1 %succeeded, label %outputs, label %fail

outputs:
  %output = phi i64 [ 0, %ended ], [ %output.next, %passed ]
  %has_more = icmp slt i64 %output, %count
  br i1 %has_more, label %inspect, label %succeed

inspect:
  %is_written.at = getelementptr %Span, ptr %spans, i64 %output, i32 2
  %is_written = load i1, ptr %is_written.at
  br i1 %is_written, label %mark, label %passed

mark:
  %written = call ptr @argument(ptr %objects, i64 %output, ptr %libraries)
  %has_raised = call i1 @mark_written(ptr %written, ptr %libraries)
  br i1 %has_raised, label %raise, label %passed

passed:
  %output.next = add i64 %output, 1
  br label %outputs

succeed:
  %none = call ptr @none()
  ret ptr %none

raise:
  ret ptr null

fail:
  %status = phi i32 [ -1, %entry ], [ -1, %read ], [ -1, %separate ], [ -2, %pool ], [ %result, %ended ]
  %detail = call ptr @PyBytes_FromStringAndSize(ptr %detail.at, i64 512)
  %failure = call ptr (ptr, ...) @Py_BuildValue(ptr @failure_format, i32 %status, ptr %detail)
  ret ptr %failure
}

define private ptr @append(ptr %end, i64 %value) {
  store i64 %value, ptr %end
  %after = getelementptr i64, ptr %end, i64 1
  ret ptr %after
}

; Appends an array's device, rank, shape and strides, and the first argument that has its address.
define private ptr @append_layout(ptr %start, ptr %tensor, ptr %addresses) {
entry:
  %read = load %DLTensor, ptr %tensor
  %data = extractvalue %DLTensor %read, 0
  %rank = extractvalue %DLTensor %read, 3
  %shape = extractvalue %DLTensor %read, 5
  %strides = extractvalue %DLTensor %read, 6
  %address = ptrtoint ptr %data to i64
  br label %search

search:
  %twin = phi i32 [ 0, %entry ], [ %twin.next, %search ]
  %other = call i64 @word(ptr %addresses, i32 %twin)
  %twin.next = add i32 %twin, 1
  %is_found = icmp eq i64 %other, %address
  br i1 %is_found, label %found, label %search

found:
  %twin.high = shl i32 %twin, 8
  %both = or i32 %twin.high, %rank
  %both.wide = zext i32 %both to i64
  %device.at = getelementptr %DLTensor, ptr %tensor, i64 0, i32 1
  %device = load i64, ptr %device.at
  %with_device = call ptr @append(ptr %start, i64 %device)
  %first = call ptr @append(ptr %with_device, i64 %both.wide)
  br label %test

test:
  %dimension = phi i32 [ 0, %found ], [ %next, %copy ]
  %end = phi ptr [ %first, %found ], [ %end.next, %copy ]
  %more = icmp slt i32 %dimension, %rank
  br i1 %more, label %copy, label %done

copy:
  %size = call i64 @word(ptr %shape, i32 %dimension)
  %stride = call i64 @word(ptr %strides, i32 %dimension)
  %middle = call ptr @append(ptr %end, i64 %size)
  %end.next = call ptr @append(ptr %middle, i64 %stride)
  %next = add i32 %dimension, 1
  br label %test

done:
  ret ptr %end
}

; A METH_FASTCALL function whose `self` is the address of the libraries, as bytes.
; Returns bytes that are equal for calls of a jit function that run alike, or None if an argument
; is no array that the fast path reads, float, int, bool, string or None. A string is known by its address.
define ptr @treadle_call_key(ptr %self, ptr %objects, i64 %count) {
entry:
  %tensor = alloca %DLTensor
  %overflow.at = alloca i32
  %table = call ptr @PyBytes_AsString(ptr %self)
  %libraries = load ptr, ptr %table
  %is_short = icmp sle i64 %count, 64
  br i1 %is_short, label %reserve, label %refuse

reserve:
  %words = alloca [132 x i64], i64 %count
  %addresses = alloca i64, i64 %count
  br label %test

test:
  %position = phi i64 [ 0, %reserve ], [ %next, %advance ]
  %start = phi ptr [ %words, %reserve ], [ %end, %advance ]
  %more = icmp slt i64 %position, %count
  br i1 %more, label %read, label %done

read:
  %given.at = getelementptr ptr, ptr %objects, i64 %position
  %given = load ptr, ptr %given.at
  %type = call ptr @type_of(ptr %given)
  %type.word = ptrtoint ptr %type to i64
  %typed = call ptr @append(ptr %start, i64 %type.word)
  %address.at = getelementptr i64, ptr %addresses, i64 %position
  store i64 -1, ptr %address.at
  %object = call ptr @unwrap(ptr %given, ptr %libraries)
  %is_array = call i1 @has_type(ptr %object, ptr %libraries, i64 0)
  br i1 %is_array, label %array, label %not_array

array:
  call void @read_array(ptr %object, ptr %tensor)
  %element = call ptr @element_type(ptr %object)
  %element.word = ptrtoint ptr %element to i64
  br label %layout

not_array:
  %is_tensor = call i1 @is_tensor(ptr %object, ptr %libraries)
  br i1 %is_tensor, label %export, label %not_tensor

export:
  %is_usable = call i1 @read_tensor(ptr %object, ptr %libraries, ptr %tensor)
  br i1 %is_usable, label %exported, label %refuse

exported:
  %dtype.at = getelementptr %DLTensor, ptr %tensor, i64 0, i32 4
  %dtype = load i32, ptr %dtype.at
  %dtype.word = zext i32 %dtype to i64
  br label %layout

layout:
  %kind = phi i64 [ %element.word, %array ], [ %dtype.word, %exported ]
  %with_kind = call ptr @append(ptr %typed, i64 %kind)
  %address = load i64, ptr %tensor
  store i64 %address, ptr %address.at
  %with_layout = call ptr @append_layout(ptr %with_kind, ptr %tensor, ptr %addresses)
  br label %advance

not_tensor:
  %is_ours = call i1 @read_device_array(ptr %object, ptr %libraries, ptr %tensor)
  br i1 %is_ours, label %exported, label %not_ours

not_ours:
  %is_float = icmp eq ptr %type, @PyFloat_Type
  br i1 %is_float, label %advance, label %not_float

not_float:
  %is_int = icmp eq ptr %type, @PyLong_Type
  br i1 %is_int, label %int, label %not_int

int:
  %whole = call i64 @PyLong_AsLongLongAndOverflow(ptr %given, ptr %overflow.at)
  %with_whole = call ptr @append(ptr %typed, i64 %whole)
  %overflow = load i32, ptr %overflow.at
  %fits = icmp eq i32 %overflow, 0
  br i1 %fits, label %advance, label %refuse

not_int:
  %is_bool = icmp eq ptr %type, @PyBool_Type
  %is_string = icmp eq ptr %type, @PyUnicode_Type
  %is_none = icmp eq ptr %given, @_Py_NoneStruct
  %is_named = or i1 %is_bool, %is_none
  %is_fixed = or i1 %is_named, %is_string
  %identity = ptrtoint ptr %given to i64
  %with_identity = call ptr @append(ptr %typed, i64 %identity)
  br i1 %is_fixed, label %advance, label %refuse

advance:
  %end = phi ptr [ %with_layout, %layout ], [ %typed, %not_ours ], [ %with_whole, %int ], [ %with_identity, %not_int ]
  %next = add i64 %position, 1
  br label %test

done:
  %start.word = ptrtoint ptr %start to i64
  %words.word = ptrtoint ptr %words to i64
  %length = sub i64 %start.word, %words.word
  %key = call ptr @PyBytes_FromStringAndSize(ptr %words, i64 %length)
  ret ptr %key

refuse:
  %none = call ptr @none()
  ret ptr %none
}
