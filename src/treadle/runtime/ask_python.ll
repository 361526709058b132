; Lets a CPU kernel call Python, from any thread.
;
; The context is a pair: the handler to call, and a list for its exceptions. They are caught here, because
; Python code could itself be interrupted while it catches one.

@request_and_words = private constant [3 x i8] c"iK\00"

declare void @PyErr_Clear()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare i32 @PyException_SetTraceback(ptr, ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyList_Append(ptr, ptr)
declare i64 @PyList_Size(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyTuple_GetItem(ptr, i64)
declare void @Py_DecRef(ptr)

define private void @catch(ptr %exceptions) {
  %type.at = alloca ptr
  %value.at = alloca ptr
  %traceback.at = alloca ptr
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %traceback.at)
  call void @PyErr_NormalizeException(ptr %type.at, ptr %value.at, ptr %traceback.at)
  %type = load ptr, ptr %type.at
  %value = load ptr, ptr %value.at
  %traceback = load ptr, ptr %traceback.at
  %is_bare = icmp eq ptr %traceback, null
  br i1 %is_bare, label %keep, label %attach

attach:
  call i32 @PyException_SetTraceback(ptr %value, ptr %traceback)
  br label %keep

keep:
  call i32 @PyList_Append(ptr %exceptions, ptr %value)
  call void @PyErr_Clear()
  call void @Py_DecRef(ptr %type)
  call void @Py_DecRef(ptr %value)
  call void @Py_DecRef(ptr %traceback)
  ret void
}

; Returns 0, or 1 if this request or an earlier one has raised.
define i32 @treadle_ask_python(ptr %context, i32 %request, ptr %words) {
entry:
  %state = call i32 @PyGILState_Ensure()
  %server = call ptr @PyTuple_GetItem(ptr %context, i64 0)
  %exceptions = call ptr @PyTuple_GetItem(ptr %context, i64 1)
  %count = call i64 @PyList_Size(ptr %exceptions)
  %is_healthy = icmp eq i64 %count, 0
  br i1 %is_healthy, label %ask, label %done

ask:
  %address = ptrtoint ptr %words to i64
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %server, ptr @request_and_words, i32 %request, i64 %address)
  call void @Py_DecRef(ptr %result)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %fail, label %done

fail:
  call void @catch(ptr %exceptions)
  br label %done

done:
  %status = phi i32 [ 1, %entry ], [ 0, %ask ], [ 1, %fail ]
  call void @PyGILState_Release(i32 %state)
  ret i32 %status
}
