; The fast path for calling a kernel from Python, on arrays that need no conversion.
; It reads the arrays' own fields, because asking Python for them costs more than a small kernel.

; fast_call.py fills these in.
%Detail = type [64 x i64]  ; DETAIL_WORDS, in ir/stmt.py
; The kernel, configure, NumPy's array type, ours, the count, and libraries.mark_written.
%Header = type { ptr, ptr, ptr, ptr, i64, ptr }
%Expected = type { ptr, i64, i32, i32 }     ; descr, item size, flags, DLPack dtype
%Table = type { %Header, [0 x %Expected] }

; CPython's and NumPy's layouts. %Head, which ends with the object's type, is defined for us.
%Array = type { %Head, ptr, i32, ptr, ptr, ptr, ptr, i32 }
%Wrapper = type { %Head, ptr }                         ; treadle.nd.NDArray and its first slot
%DLTensor = type { ptr, i32, i32, i32, i32, ptr, ptr, i64 }
%Span = type { i64, i64, i1 }                          ; first byte, one past the last, is written

@failure_format = private constant [3 x i8] c"iN\00"
@_Py_NoneStruct = external global i8

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @Py_BuildValue(ptr, ...)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

; The NumPy array inside one of our arrays, or else the object itself.
define private ptr @unwrap(ptr %object, ptr %wrapper_type) {
  %type.at = getelementptr %Head, ptr %object, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %is_wrapper = icmp eq ptr %type, %wrapper_type
  br i1 %is_wrapper, label %open, label %keep

open:
  %inner.at = getelementptr %Wrapper, ptr %object, i64 0, i32 1
  %inner = load ptr, ptr %inner.at
  ret ptr %inner

keep:
  ret ptr %object
}

; Describes `object` in `tensor` and `span`, if it is just the array that is expected.
define private i1 @describe(ptr %object, ptr %array_type, ptr %expected, ptr %tensor, ptr %span) {
  %type.at = getelementptr %Head, ptr %object, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %check, label %refuse

check:
  %want = load %Expected, ptr %expected
  %want.descr = extractvalue %Expected %want, 0
  %item_size = extractvalue %Expected %want, 1
  %want.flags = extractvalue %Expected %want, 2
  %dtype = extractvalue %Expected %want, 3
  %array = load %Array, ptr %object
  %data = extractvalue %Array %array, 1
  %rank = extractvalue %Array %array, 2
  %shape = extractvalue %Array %array, 3
  %descr = extractvalue %Array %array, 6
  %flags = extractvalue %Array %array, 7
  %same_dtype = icmp eq ptr %descr, %want.descr
  %present = and i32 %flags, %want.flags
  %has_flags = icmp eq i32 %present, %want.flags
  %fits = and i1 %same_dtype, %has_flags
  br i1 %fits, label %measure, label %refuse

measure:
  %dimension = phi i32 [ 0, %check ], [ %next, %multiply ]
  %bytes = phi i64 [ %item_size, %check ], [ %product, %multiply ]
  %more = icmp slt i32 %dimension, %rank
  br i1 %more, label %multiply, label %accept

multiply:
  %size.at = getelementptr i64, ptr %shape, i32 %dimension
  %size = load volatile i64, ptr %size.at  ; Volatile keeps this short loop from being vectorized.
  %product = mul i64 %bytes, %size
  %next = add i32 %dimension, 1
  br label %measure

accept:
  %with_data = insertvalue %DLTensor { ptr null, i32 1, i32 0, i32 0, i32 0, ptr null, ptr null, i64 0 }, ptr %data, 0
  %with_rank = insertvalue %DLTensor %with_data, i32 %rank, 3
  %with_dtype = insertvalue %DLTensor %with_rank, i32 %dtype, 4
  %described = insertvalue %DLTensor %with_dtype, ptr %shape, 5
  store %DLTensor %described, ptr %tensor
  %first = ptrtoint ptr %data to i64
  %end = add i64 %first, %bytes
  %writeable = and i32 %want.flags, 1024
  %is_written = icmp ne i32 %writeable, 0
  %with_first = insertvalue %Span undef, i64 %first, 0
  %with_end = insertvalue %Span %with_first, i64 %end, 1
  %measured = insertvalue %Span %with_end, i1 %is_written, 2
  store %Span %measured, ptr %span
  ret i1 true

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

; The object that owns a NumPy array's memory, or null if NumPy itself does.
define private ptr @lender_of(ptr %array, ptr %array_type) {
entry:
  br label %climb

climb:
  %view = phi ptr [ %array, %entry ], [ %base, %inspect ]
  %base.at = getelementptr %Array, ptr %view, i64 0, i32 5
  %base = load ptr, ptr %base.at
  %is_own = icmp eq ptr %base, null
  br i1 %is_own, label %done, label %inspect

inspect:
  %type.at = getelementptr %Head, ptr %base, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %climb, label %done

done:
  ret ptr %base
}

; Tells Python of each output that may be a PyTorch tensor's memory. Returns None, or null if that
; raised.
define private ptr @mark_outputs(%Header %header, ptr %objects, ptr %spans) {
entry:
  %array_type = extractvalue %Header %header, 2
  %wrapper_type = extractvalue %Header %header, 3
  %count = extractvalue %Header %header, 4
  %mark_written = extractvalue %Header %header, 5
  br label %test

test:
  %position = phi i64 [ 0, %entry ], [ %next, %advance ]
  %more = icmp slt i64 %position, %count
  br i1 %more, label %read, label %done

read:
  %is_written.at = getelementptr %Span, ptr %spans, i64 %position, i32 2
  %is_written = load i1, ptr %is_written.at
  br i1 %is_written, label %trace, label %advance

trace:
  %object.at = getelementptr ptr, ptr %objects, i64 %position
  %given = load ptr, ptr %object.at
  %array = call ptr @unwrap(ptr %given, ptr %wrapper_type)
  %lender = call ptr @lender_of(ptr %array, ptr %array_type)
  %is_own = icmp eq ptr %lender, null
  br i1 %is_own, label %advance, label %mark

mark:
  %result = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %mark_written, ptr %lender, ptr null)
  call void @Py_DecRef(ptr %result)
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %fail, label %advance

advance:
  %next = add i64 %position, 1
  br label %test

done:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct

fail:
  ret ptr null
}

; A METH_FASTCALL function whose `self` is the table, as bytes.
; Returns None, or (status, detail): -1 if the arguments need Python's help, -2 if the pool's
; setting is bad, or else the kernel's own status.
define ptr @treadle_fast_call(ptr %self, ptr %objects, i64 %count) {
entry:
  %detail.at = alloca %Detail
  store [2 x i64] zeroinitializer, ptr %detail.at
  %table = call ptr @PyBytes_AsString(ptr %self)
  %header = load %Header, ptr %table
  %kernel = extractvalue %Header %header, 0
  %configure = extractvalue %Header %header, 1
  %array_type = extractvalue %Header %header, 2
  %wrapper_type = extractvalue %Header %header, 3
  %want.count = extractvalue %Header %header, 4
  %right_count = icmp eq i64 %count, %want.count
  br i1 %right_count, label %reserve, label %fail

reserve:
  %tensors = alloca %DLTensor, i64 %count
  %spans = alloca %Span, i64 %count
  br label %test

test:
  %position = phi i64 [ 0, %reserve ], [ %next, %separate ]
  %more = icmp slt i64 %position, %count
  br i1 %more, label %read, label %ready

read:
  %object.at = getelementptr ptr, ptr %objects, i64 %position
  %given = load ptr, ptr %object.at
  %object = call ptr @unwrap(ptr %given, ptr %wrapper_type)
  %expected = getelementptr %Table, ptr %table, i64 0, i32 1, i64 %position
  %tensor = getelementptr %DLTensor, ptr %tensors, i64 %position
  %span = getelementptr %Span, ptr %spans, i64 %position
  %plain = call i1 @describe(ptr %object, ptr %array_type, ptr %expected, ptr %tensor, ptr %span)
  br i1 %plain, label %separate, label %fail

separate:
  %collision = call i1 @collides(ptr %spans, i64 %position)
  %next = add i64 %position, 1
  br i1 %collision, label %fail, label %test

ready:
  %is_serial = icmp eq ptr %configure, null
  br i1 %is_serial, label %run, label %pool

pool:
  ; Under the GIL, so that no Python thread changes the environment while it is read.
  %setting = call i32 %configure()
  %configured = icmp eq i32 %setting, 0
  br i1 %configured, label %run, label %fail

run:
  %thread = call ptr @PyEval_SaveThread()
  %result = call i32 %kernel(ptr %tensors, ptr %detail.at)
  call void @PyEval_RestoreThread(ptr %thread)
  %succeeded = icmp eq i32 %result, 0
  br i1 %succeeded, label %succeed, label %fail

succeed:
  %none = call ptr @mark_outputs(%Header %header, ptr %objects, ptr %spans)
  ret ptr %none

fail:
  %status = phi i32 [ -1, %entry ], [ -1, %read ], [ -1, %separate ], [ -2, %pool ], [ %result, %run ]
  %detail = call ptr @PyBytes_FromStringAndSize(ptr %detail.at, i64 512)
  %failure = call ptr (ptr, ...) @Py_BuildValue(ptr @failure_format, i32 %status, ptr %detail)
  ret ptr %failure
}
