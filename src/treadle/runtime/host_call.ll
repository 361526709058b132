; Calls a GPU module's host code from Python, with a device table that calls back into Python.
;
; The GIL is held throughout, so an exception simply stays pending while the host code leaves.
; A ctypes callback would instead print and drop a KeyboardInterrupt that comes as it starts.

%Detail = type [64 x i64]  ; DETAIL_WORDS, in ir/stmt.py
%Device = type { ptr, ptr, ptr, ptr, ptr, ptr, ptr }  ; context, allocate, free, launch, call, read, report

@allocate_name = private constant [9 x i8] c"allocate\00"
@free_name = private constant [5 x i8] c"free\00"
@launch_name = private constant [7 x i8] c"launch\00"
@read_name = private constant [5 x i8] c"read\00"
@report_name = private constant [7 x i8] c"report\00"
@call_name = private constant [5 x i8] c"call\00"
@number_and_word = private constant [3 x i8] c"iK\00"
@one_word = private constant [2 x i8] c"K\00"
@number_and_object = private constant [3 x i8] c"iN\00"
@two_words = private constant [3 x i8] c"KK\00"
@none_format = private constant [1 x i8] c"\00"

declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyErr_Occurred()
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyObject_CallMethod(ptr, ptr, ptr, ...)
declare ptr @Py_BuildValue(ptr, ...)
declare void @Py_DecRef(ptr)

define private i1 @is_raising() {
  %exception = call ptr @PyErr_Occurred()
  %pending = icmp ne ptr %exception, null
  ret i1 %pending
}

define private ptr @ask_for_address(ptr %context, ptr %method, i64 %word) {
  %raising = call i1 @is_raising()
  br i1 %raising, label %fail, label %ask

ask:
  %result = call ptr (ptr, ptr, ptr, ...) @PyObject_CallMethod(ptr %context, ptr %method, ptr @one_word, i64 %word)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %fail, label %succeed

succeed:
  %address = call ptr @PyLong_AsVoidPtr(ptr %result)
  call void @Py_DecRef(ptr %result)
  ret ptr %address

fail:
  ret ptr null
}

define private ptr @allocate(ptr %context, i64 %bytes) {
  %address = call ptr @ask_for_address(ptr %context, ptr @allocate_name, i64 %bytes)
  ret ptr %address
}

define private ptr @report(ptr %context, i32 %first_status) {
  %word = zext i32 %first_status to i64
  %address = call ptr @ask_for_address(ptr %context, ptr @report_name, i64 %word)
  ret ptr %address
}

; Python cannot run while an exception is pending. The context frees what is left when it ends.
define private void @release(ptr %context, ptr %address) {
  %raising = call i1 @is_raising()
  br i1 %raising, label %done, label %ask

ask:
  %word = ptrtoint ptr %address to i64
  %result = call ptr (ptr, ptr, ptr, ...) @PyObject_CallMethod(ptr %context, ptr @free_name, ptr @one_word, i64 %word)
  call void @Py_DecRef(ptr %result)
  br label %done

done:
  ret void
}

define private i32 @launch(ptr %context, i32 %kernel, ptr %words, i32 %count) {
  %raising = call i1 @is_raising()
  br i1 %raising, label %fail, label %ask

ask:
  %wide_count = zext i32 %count to i64
  %size = mul i64 %wide_count, 8
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %words, i64 %size)
  %result = call ptr (ptr, ptr, ptr, ...) @PyObject_CallMethod(ptr %context, ptr @launch_name, ptr @number_and_object, i32 %kernel, ptr %bytes)
  call void @Py_DecRef(ptr %result)
  %raised = icmp eq ptr %result, null
  %status = zext i1 %raised to i32
  ret i32 %status

fail:
  ret i32 1
}

define private i32 @call(ptr %context, i32 %request, ptr %words) {
  %raising = call i1 @is_raising()
  br i1 %raising, label %fail, label %ask

ask:
  %address = ptrtoint ptr %words to i64
  %result = call ptr (ptr, ptr, ptr, ...) @PyObject_CallMethod(ptr %context, ptr @call_name, ptr @number_and_word, i32 %request, i64 %address)
  call void @Py_DecRef(ptr %result)
  %raised = icmp eq ptr %result, null
  %status = zext i1 %raised to i32
  ret i32 %status

fail:
  ret i32 1
}

define private i32 @read_back(ptr %context, ptr %address, ptr %into, i64 %bytes) {
  %raising = call i1 @is_raising()
  br i1 %raising, label %fail, label %ask

ask:
  %result = call ptr (ptr, ptr, ptr, ...) @PyObject_CallMethod(ptr %context, ptr @read_name, ptr @two_words, ptr %address, ptr %into)
  call void @Py_DecRef(ptr %result)
  %raised = icmp eq ptr %result, null
  %status = zext i1 %raised to i32
  ret i32 %status

fail:
  ret i32 1
}

; Returns None, or (status, detail), or null with an exception pending.
define ptr @treadle_host_call(ptr %host_code, ptr %tensors, ptr %context) {
  %detail.at = alloca %Detail
  store [2 x i64] zeroinitializer, ptr %detail.at
  %device = alloca %Device
  %table = insertvalue %Device { ptr null, ptr @allocate, ptr @release, ptr @launch, ptr @call, ptr @read_back, ptr @report }, ptr %context, 0
  store %Device %table, ptr %device
  %status = call i32 %host_code(ptr %tensors, ptr %device, ptr %detail.at)
  %raising = call i1 @is_raising()
  br i1 %raising, label %raise, label %report

report:
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %succeed, label %fail

succeed:
  %none = call ptr (ptr, ...) @Py_BuildValue(ptr @none_format)
  ret ptr %none

fail:
  %detail = call ptr @PyBytes_FromStringAndSize(ptr %detail.at, i64 512)
  %result = call ptr (ptr, ...) @Py_BuildValue(ptr @number_and_object, i32 %status, ptr %detail)
  ret ptr %result

raise:
  ret ptr null
}
