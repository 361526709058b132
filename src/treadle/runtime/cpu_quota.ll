; Reads the CPU quota that Linux's control groups put on this process, as in a container.
; It is part of the thread pool, and is not in Python because an exported library needs it too.
;
; /proc/self/cgroup names the process's group in each hierarchy, and /proc/self/mountinfo says
; where a part of each hierarchy can be read. A quota on any enclosing group applies as well.

@groups_file = private constant [18 x i8] c"/proc/self/cgroup\00"
@mounts_file = private constant [21 x i8] c"/proc/self/mountinfo\00"
@for_reading = private constant [3 x i8] c"re\00"
@v1_group = private constant [23 x i8] c"%*d:%255[^:]:%4095[^\0A]\00"
@v2_group = private constant [13 x i8] c"0::%4095[^\0A]\00"
@mount_head = private constant [26 x i8] c"%*s %*s %*s %4095s %4095s\00"
@mount_tail = private constant [18 x i8] c" - %15s %*s %255s\00"
@tail_mark = private constant [4 x i8] c" - \00"
@v1_type = private constant [7 x i8] c"cgroup\00"
@v2_type = private constant [8 x i8] c"cgroup2\00"
@between_commas = private constant [5 x i8] c",%s,\00"
@cpu_controller = private constant [6 x i8] c",cpu,\00"
@octal_escape = private constant [5 x i8] c"\5C%3o\00"
@joined = private constant [5 x i8] c"%s%s\00"
@two_numbers = private constant [10 x i8] c"%lld %lld\00"
@v1_quota = private constant [18 x i8] c"/cpu.cfs_quota_us\00"
@v1_period = private constant [19 x i8] c"/cpu.cfs_period_us\00"
@v2_quota_and_period = private constant [9 x i8] c"/cpu.max\00"

declare ptr @fopen(ptr, ptr)
declare i32 @fclose(ptr)
declare i64 @getline(ptr, ptr, ptr)
declare void @free(ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @sscanf(ptr, ptr, ...)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare i32 @strcmp(ptr, ptr)
declare i32 @strncmp(ptr, ptr, i64)
declare i64 @strlen(ptr)
declare ptr @strrchr(ptr, i32)
declare ptr @strstr(ptr, ptr)

; Each quota below is a number of CPUs, rounded up. It is unsigned, and -1 means no limit.

define internal i64 @read_quota() {
  %quota = call i64 @treadle_cpu_quota(ptr @groups_file, ptr @mounts_file)
  ret i64 %quota
}

define i64 @treadle_cpu_quota(ptr %groups_file, ptr %mounts_file) {
  %quota = call i64 @least_of_lines(ptr %groups_file, ptr @quota_of_group, ptr %mounts_file)
  ret i64 %quota
}

; The least `i64 measure(ptr line, ptr context)` over the lines of a file.
define internal i64 @least_of_lines(ptr %name, ptr %measure, ptr %context) {
entry:
  %line_at = alloca ptr
  %capacity_at = alloca i64
  store ptr null, ptr %line_at
  store i64 0, ptr %capacity_at
  %file = call ptr @fopen(ptr %name, ptr @for_reading)
  %is_missing = icmp eq ptr %file, null
  br i1 %is_missing, label %unlimited, label %read

unlimited:
  ret i64 -1

read:
  %least = phi i64 [-1, %entry], [%lesser, %use]
  %length = call i64 @getline(ptr %line_at, ptr %capacity_at, ptr %file)
  %line = load ptr, ptr %line_at
  %has_ended = icmp slt i64 %length, 0
  br i1 %has_ended, label %done, label %use

use:
  %quota = call i64 %measure(ptr %line, ptr %context)
  %lesser = call i64 @llvm.umin.i64(i64 %least, i64 %quota)
  br label %read

done:
  call void @free(ptr %line)
  call i32 @fclose(ptr %file)
  ret i64 %least
}

; Whether a list with commas has "cpu". It may also have "cpuset" or "cpuacct".
define internal i1 @lists_cpu(ptr %list) {
  %padded = alloca [260 x i8]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %padded, i64 260, ptr @between_commas, ptr %list)
  %found = call ptr @strstr(ptr %padded, ptr @cpu_controller)
  %is_listed = icmp ne ptr %found, null
  ret i1 %is_listed
}

%Group = type { i1, [4096 x i8] }  ; whether it is of version 2, and its path

; The line is "0::/path" in version 2, and such as "4:cpu,cpuacct:/path" in version 1.
define internal i64 @quota_of_group(ptr %line, ptr %mounts_file) {
entry:
  %group = alloca %Group
  %controllers = alloca [256 x i8]
  %path = getelementptr %Group, ptr %group, i64 0, i32 1
  %v2_fields = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @v2_group, ptr %path)
  %is_v2 = icmp eq i32 %v2_fields, 1
  store i1 %is_v2, ptr %group
  br i1 %is_v2, label %search, label %parse_v1

parse_v1:
  %v1_fields = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @v1_group, ptr %controllers, ptr %path)
  %is_v1 = icmp eq i32 %v1_fields, 2
  br i1 %is_v1, label %check_controllers, label %unlimited

check_controllers:
  %limits_cpu = call i1 @lists_cpu(ptr %controllers)
  br i1 %limits_cpu, label %search, label %unlimited

search:
  %quota = call i64 @least_of_lines(ptr %mounts_file, ptr @quota_in_mount, ptr %group)
  ret i64 %quota

unlimited:
  ret i64 -1
}

; The line is "id parent device root point options [tags] - type source options". The group
; called `root` is the folder `point`, and the groups below it are the folders inside.
define internal i64 @quota_in_mount(ptr %line, ptr %group) {
entry:
  %root = alloca [4096 x i8]
  %point = alloca [4096 x i8]
  %folder = alloca [4096 x i8]
  %type = alloca [16 x i8]
  %options = alloca [256 x i8]
  %is_v2 = load i1, ptr %group
  %path = getelementptr %Group, ptr %group, i64 0, i32 1
  %tail = call ptr @strstr(ptr %line, ptr @tail_mark)
  %has_tail = icmp ne ptr %tail, null
  br i1 %has_tail, label %parse, label %unlimited

parse:
  %head_fields = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @mount_head, ptr %root, ptr %point)
  %tail_fields = call i32 (ptr, ptr, ...) @sscanf(ptr %tail, ptr @mount_tail, ptr %type, ptr %options)
  %fields = add i32 %head_fields, %tail_fields
  %is_whole = icmp eq i32 %fields, 4
  br i1 %is_whole, label %check_hierarchy, label %unlimited

check_hierarchy:
  %wanted_type = select i1 %is_v2, ptr @v2_type, ptr @v1_type
  %type_order = call i32 @strcmp(ptr %type, ptr %wanted_type)
  %has_type = icmp eq i32 %type_order, 0
  %has_cpu = call i1 @lists_cpu(ptr %options)
  %limits_cpu = or i1 %is_v2, %has_cpu
  %is_hierarchy = and i1 %has_type, %limits_cpu
  br i1 %is_hierarchy, label %check_prefix, label %unlimited

check_prefix:
  call void @unescape(ptr %root)
  call void @unescape(ptr %point)
  %root_length = call i64 @strlen(ptr %root)
  %is_top = icmp eq i64 %root_length, 1
  %shared = select i1 %is_top, i64 0, i64 %root_length
  %prefix_order = call i32 @strncmp(ptr %path, ptr %root, i64 %shared)
  %has_prefix = icmp eq i32 %prefix_order, 0
  br i1 %has_prefix, label %check_boundary, label %unlimited

check_boundary:
  %rest = getelementptr i8, ptr %path, i64 %shared
  %next = load i8, ptr %rest
  switch i8 %next, label %unlimited [i8 0, label %locate  i8 47, label %locate]  ; the end, or "/"

locate:
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %folder, i64 4096, ptr @joined, ptr %point, ptr %rest)
  %point_length = call i64 @strlen(ptr %point)
  %below_point = getelementptr i8, ptr %folder, i64 %point_length
  br label %read

read:
  %least = phi i64 [-1, %locate], [%lesser, %climb]
  %quota = call i64 @quota_in_folder(ptr %folder, i1 %is_v2)
  %lesser = call i64 @llvm.umin.i64(i64 %least, i64 %quota)
  %slash = call ptr @strrchr(ptr %below_point, i32 47)
  %is_at_point = icmp eq ptr %slash, null
  br i1 %is_at_point, label %done, label %climb

climb:
  store i8 0, ptr %slash
  br label %read

done:
  ret i64 %lesser

unlimited:
  ret i64 -1
}

; mountinfo writes a space or a backslash as a backslash and three octal digits.
define internal void @unescape(ptr %text) {
entry:
  %code_at = alloca i32
  br label %copy

copy:
  %from = phi ptr [%text, %entry], [%next_from, %copy]
  %to = phi ptr [%text, %entry], [%next_to, %copy]
  %letter = load i8, ptr %from
  %widened = zext i8 %letter to i32
  store i32 %widened, ptr %code_at
  %fields = call i32 (ptr, ptr, ...) @sscanf(ptr %from, ptr @octal_escape, ptr %code_at)
  %is_escape = icmp eq i32 %fields, 1
  %step = select i1 %is_escape, i64 4, i64 1
  %code = load i32, ptr %code_at
  %meant = trunc i32 %code to i8
  store i8 %meant, ptr %to
  %next_from = getelementptr i8, ptr %from, i64 %step
  %next_to = getelementptr i8, ptr %to, i64 1
  %has_ended = icmp eq i8 %letter, 0
  br i1 %has_ended, label %done, label %copy

done:
  ret void
}

; A group may run for `quota` microseconds in each `period`. No limit is written as "max" or -1.
define internal i64 @quota_in_folder(ptr %folder, i1 %is_v2) {
entry:
  %numbers = alloca [3 x i64]
  store [3 x i64] zeroinitializer, ptr %numbers
  %period_at = getelementptr i64, ptr %numbers, i64 1
  br i1 %is_v2, label %read_v2, label %read_v1

read_v2:
  call void @read_numbers(ptr %folder, ptr @v2_quota_and_period, ptr %numbers)
  br label %check

read_v1:
  call void @read_numbers(ptr %folder, ptr @v1_quota, ptr %numbers)
  call void @read_numbers(ptr %folder, ptr @v1_period, ptr %period_at)
  br label %check

check:
  %quota = load i64, ptr %numbers
  %period = load i64, ptr %period_at
  %lesser = call i64 @llvm.smin.i64(i64 %quota, i64 %period)
  %is_limited = icmp sgt i64 %lesser, 0
  br i1 %is_limited, label %divide, label %unlimited

divide:
  %all_but_one = sub i64 %quota, 1
  %whole = udiv i64 %all_but_one, %period
  %cpus = add i64 %whole, 1
  ret i64 %cpus

unlimited:
  ret i64 -1
}

; Reads up to two numbers from the start of a file, if there is one.
define internal void @read_numbers(ptr %folder, ptr %name, ptr %first_at) {
entry:
  %path = alloca [4096 x i8]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 4096, ptr @joined, ptr %folder, ptr %name)
  %file = call ptr @fopen(ptr %path, ptr @for_reading)
  %is_missing = icmp eq ptr %file, null
  br i1 %is_missing, label %done, label %read

read:
  %second_at = getelementptr i64, ptr %first_at, i64 1
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @two_numbers, ptr %first_at, ptr %second_at)
  call i32 @fclose(ptr %file)
  br label %done

done:
  ret void
}
