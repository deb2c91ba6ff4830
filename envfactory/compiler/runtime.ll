; What every program needs, in LLVM's assembly text. machine.py describes a program's table of words.
;
; `getelementptr` adds to an address. The objects of Python and NumPy are read as their C headers lay them out.

%Head = type [$HEAD_BYTES x i8]
%Array = type { %Head, ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; data, ndim, shape, strides, base, dtype, flags
%Dtype = type { %Head, ptr, i8, i8, i8, i8, i32 }           ; scalar type, kind, letter, byte order, unused, number
%Call = type { ptr, i64, i64, ptr }                         ; function, length, owns its result, result

declare ptr @PyErr_Occurred()
declare void @PyErr_Clear()
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyObject_GetItem(ptr, ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare i32 @PyTuple_SetItem(ptr, ptr, ptr)
declare ptr @PyArray_New(ptr, i32, ptr, i32, ptr, ptr, i32, i32, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyDict_New()
declare ptr @PyTuple_New(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @memmove(ptr, ptr, ptr)
@PyArray_Type = external global i8
@PyFloat_Type = external global i8
@_Py_NoneStruct = external global i8

; Makes the calls in turn until one gives null, or the last, which has no function. Then lets go of what they own.
define ptr @run(ptr %table, ptr %arguments) {
start:
  %words = call ptr @data_of(ptr %table)
  %busy_word = getelementptr i64, ptr %words, i64 1
  %busy = load i64, ptr %busy_word
  %is_free = icmp eq i64 %busy, 0
  br i1 %is_free, label %begin, label %give_up
begin:
  store i64 1, ptr %busy_word
  %arguments_word = getelementptr i64, ptr %words, i64 2
  store ptr %arguments, ptr %arguments_word
  %first = getelementptr i64, ptr %words, i64 3
  br label %next
next:
  %call = phi ptr [%first, %begin], [%following, %make]
  %result = phi ptr [null, %begin], [%given, %make]
  %function = load ptr, ptr %call
  %is_end = icmp eq ptr %function, null
  br i1 %is_end, label %stop, label %make
make:
  %operands = getelementptr %Call, ptr %call, i64 1
  %given = call ptr %function(ptr %words, ptr %operands)
  %result_word = getelementptr %Call, ptr %call, i64 0, i32 3
  store ptr %given, ptr %result_word
  %following = call ptr @after(ptr %call)
  %failed = icmp eq ptr %given, null
  br i1 %failed, label %stop, label %next
stop:
  %outcome = phi ptr [%result, %next], [null, %make]
  br label %tidy
tidy:
  %made = phi ptr [%first, %stop], [%later, %look], [%later, %let_go]
  %is_tidy = icmp eq ptr %made, %call
  br i1 %is_tidy, label %finish, label %look
look:
  %later = call ptr @after(ptr %made)
  %owns_word = getelementptr %Call, ptr %made, i64 0, i32 2
  %owns = load i64, ptr %owns_word
  %is_owned = icmp ne i64 %owns, 0
  br i1 %is_owned, label %let_go, label %tidy
let_go:
  %object_word = getelementptr %Call, ptr %made, i64 0, i32 3
  %object = load ptr, ptr %object_word
  call void @Py_DecRef(ptr %object)
  br label %tidy
finish:
  store i64 0, ptr %busy_word
  %has_outcome = icmp ne ptr %outcome, null
  br i1 %has_outcome, label %give, label %look_for_error
look_for_error:
  %error = call ptr @PyErr_Occurred()
  %has_error = icmp ne ptr %error, null
  br i1 %has_error, label %give, label %give_up
give:
  ret ptr %outcome
give_up:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
}

define internal ptr @after(ptr %call) alwaysinline {
  %length_word = getelementptr %Call, ptr %call, i64 0, i32 1
  %length = load i64, ptr %length_word
  %next = getelementptr i64, ptr %call, i64 %length
  ret ptr %next
}

define internal ptr @data_of(ptr %array) alwaysinline {
  %field = getelementptr %Array, ptr %array, i64 0, i32 1
  %data = load ptr, ptr %field
  ret ptr %data
}

; `container[key]`, or null.
define internal ptr @entry(ptr %container, ptr %key) alwaysinline {
  %found = call ptr @PyObject_GetItem(ptr %container, ptr %key)
  %lacking = icmp eq ptr %found, null
  br i1 %lacking, label %clear, label %give
clear:
  call void @PyErr_Clear()
  br label %give
give:
  ret ptr %found
}

; Where an object's numbers lie, or null unless it is an array of the form that `program._form` describes.
; For a 0-d array, a scalar will do.
define internal ptr @checked_data(ptr %object, ptr %form) alwaysinline {
start:
  %wanted = load { i64, i64, i64, ptr, ptr }, ptr %form
  %type_field = getelementptr i8, ptr %object, i64 $TYPE_OFFSET
  %type = load ptr, ptr %type_field
  %is_array = icmp eq ptr %type, @PyArray_Type
  br i1 %is_array, label %array, label %scalar
scalar:
  %numpy_type = extractvalue { i64, i64, i64, ptr, ptr } %wanted, 3
  %python_type = extractvalue { i64, i64, i64, ptr, ptr } %wanted, 4
  %is_numpys = icmp eq ptr %type, %numpy_type
  %is_pythons = icmp eq ptr %type, %python_type
  %is_scalar = or i1 %is_numpys, %is_pythons
  %number = getelementptr %Head, ptr %object, i64 1
  %found = select i1 %is_scalar, ptr %number, ptr null
  ret ptr %found
array:
  %fields = load %Array, ptr %object
  %dtype = extractvalue %Array %fields, 6
  %kind = load %Dtype, ptr %dtype
  %order = extractvalue %Dtype %kind, 4
  %number32 = extractvalue %Dtype %kind, 6
  %dtype_number = sext i32 %number32 to i64
  %ndim32 = extractvalue %Array %fields, 2
  %ndim = sext i32 %ndim32 to i64
  %flags32 = extractvalue %Array %fields, 7
  %flags = sext i32 %flags32 to i64
  %wanted_number = extractvalue { i64, i64, i64, ptr, ptr } %wanted, 0
  %wanted_ndim = extractvalue { i64, i64, i64, ptr, ptr } %wanted, 1
  %wanted_flags = extractvalue { i64, i64, i64, ptr, ptr } %wanted, 2
  %its_flags = and i64 %flags, %wanted_flags
  %a = icmp eq i64 %dtype_number, %wanted_number
  %b = icmp eq i64 %ndim, %wanted_ndim
  %c = icmp eq i64 %its_flags, %wanted_flags
  %d = icmp ne i8 %order, $SWAPPED
  %ab = and i1 %a, %b
  %cd = and i1 %c, %d
  %fits = and i1 %ab, %cd
  %shape = extractvalue %Array %fields, 3
  %wanted_shape = getelementptr i64, ptr %form, i64 5
  br i1 %fits, label %axis, label %refuse
axis:
  %i = phi i64 [0, %array], [%next, %compare]
  %is_done = icmp eq i64 %i, %ndim
  br i1 %is_done, label %accept, label %compare
compare:
  %size_word = getelementptr i64, ptr %shape, i64 %i
  %wanted_word = getelementptr i64, ptr %wanted_shape, i64 %i
  %size = load i64, ptr %size_word
  %wanted_size = load i64, ptr %wanted_word
  %next = add i64 %i, 1
  %is_equal = icmp eq i64 %size, %wanted_size
  br i1 %is_equal, label %axis, label %refuse
accept:
  %data = extractvalue %Array %fields, 1
  ret ptr %data
refuse:
  ret ptr null
}

define internal ptr @same(ptr %object, ptr %wanted) alwaysinline {
  %is_same = icmp eq ptr %object, %wanted
  %given = select i1 %is_same, ptr %object, ptr null
  ret ptr %given
}

define internal ptr @new_array(ptr %form) alwaysinline {
  %wanted = load { i64, i64 }, ptr %form
  %number64 = extractvalue { i64, i64 } %wanted, 0
  %ndim64 = extractvalue { i64, i64 } %wanted, 1
  %number = trunc i64 %number64 to i32
  %ndim = trunc i64 %ndim64 to i32
  %shape = getelementptr i64, ptr %form, i64 5
  %new = call ptr @PyArray_New(ptr @PyArray_Type, i32 %ndim, ptr %shape, i32 %number, ptr null, ptr null, i32 0, i32 0, ptr null)
  ret ptr %new
}

define internal ptr @hold(ptr %object) alwaysinline {
  call void @Py_IncRef(ptr %object)
  ret ptr %object
}

define internal ptr @put_in_dict(ptr %dict, ptr %key, ptr %value) alwaysinline {
  %status = call i32 @PyDict_SetItem(ptr %dict, ptr %key, ptr %value)
  %is_fine = icmp eq i32 %status, 0
  %given = select i1 %is_fine, ptr %dict, ptr null
  ret ptr %given
}

define internal ptr @put_in_tuple(ptr %tuple, ptr %place, ptr %value) alwaysinline {
  call void @Py_IncRef(ptr %value)
  call i32 @PyTuple_SetItem(ptr %tuple, ptr %place, ptr %value)
  ret ptr %tuple
}

define internal ptr @require(ptr %flag) alwaysinline {
  %byte = load i8, ptr %flag
  %is_true = icmp ne i8 %byte, 0
  %given = select i1 %is_true, ptr %flag, ptr null
  ret ptr %given
}

; One of NumPy's inner loops. `sizes` has the length, and then each array's step in bytes.
define internal ptr @ufunc(ptr %loop, ptr %its_data, ptr %sizes, ptr %a, ptr %b, ptr %c) alwaysinline {
  %arrays = alloca [3 x ptr]
  %second = getelementptr ptr, ptr %arrays, i64 1
  %third = getelementptr ptr, ptr %arrays, i64 2
  store ptr %a, ptr %arrays
  store ptr %b, ptr %second
  store ptr %c, ptr %third
  %steps = getelementptr i64, ptr %sizes, i64 1
  call void %loop(ptr %arrays, ptr %sizes, ptr %steps, ptr %its_data)
  ret ptr %a
}

define internal ptr @take_gil(ptr %thread) alwaysinline {
  call void @PyEval_RestoreThread(ptr %thread)
  ret ptr %thread
}
