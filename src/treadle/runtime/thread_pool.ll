; The thread pool behind parallel loops. It needs the C library and pthreads, and nothing else.
;
; A launch splits [0, count) into one contiguous share for each thread, and invites the workers to
; join. A thread runs its own share chunk by chunk, then steals chunks from the others. So the
; caller can finish alone, and it waits only for the workers that accepted their invitation.
;
; thread_pool.py appends what differs between systems: @clock_monotonic, @sc_nprocessors_onln,
; @relax, @on_fork_in_child, @current_cpu, @read_affinity, @write_affinity, @read_quota,
; @save_float_mode and @load_float_mode.

; A thread's mailbox and share. Slot 0 is the caller's. The fields that change at each launch have
; 128 bytes to themselves, which is the largest cache line in use.
%Slot = type {
  i64,         ; 0 next: the first iteration of the share that nobody has claimed
  i64,         ; 1 begin of the share
  i64,         ; 2 end of the share
  i32,         ; 3 state: 0 idle, 1 invited, 2 working
  i32,         ; 4 asleep: the thread needs a signal to notice a change of state
  ptr,         ; 5 pthread_t
  [88 x i8],
  [16 x i64],  ; 7 pthread_mutex_t
  [16 x i64]   ; 8 pthread_cond_t
}

; The launch in progress. A worker may read it only while its state is "working".
%Launch = type {
  ptr,         ; 0 task, or null to make the workers end
  ptr,         ; 1 closure
  i64,         ; 2 threads, the caller included
  i32,         ; 3 status: non-zero once a task has failed
  i64,         ; 4 the caller's floating-point mode: how it rounds, and what denormals become
  [88 x i8]
}

@variable_name = private constant [20 x i8] c"TREADLE_NUM_THREADS\00"
@tvm_variable_name = private constant [16 x i8] c"TVM_NUM_THREADS\00"
@max_threads = private constant i64 1024
@stack_bytes = private constant i64 9437184  ; 8 MiB, and room for the C library's own data
@full_spin_ns = private constant i64 200000
@yield_after_ns = private constant i64 20000
@retry_after_ns = private constant i64 1000000000

; The configuration. Any thread may change it at any time, so it is accessed atomically.
@wanted_threads = internal global i64 0  ; zero until the first configuration
@spin_ns = internal global i64 0
@quota = internal global i64 0  ; in CPUs, or zero until it has been read
@watches_forks = internal global i32 0
@affinity = internal global [16 x i64] zeroinitializer
@affinity_is_stale = internal global i32 0  ; some worker may have another mask than @affinity

; Whoever sets @busy owns the globals below it.
@busy = internal global i32 0
@workers = internal global i64 0
@avoided_cpu = internal global i32 -1
@next_start_ns = internal global i64 0
@launch = internal global %Launch zeroinitializer, align 128
@slots = internal global [1024 x %Slot] zeroinitializer, align 128

declare ptr @getenv(ptr)
declare i64 @strtoll(ptr, ptr, i32)
declare i64 @sysconf(i32)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)


; ---- Configuration ----

; The positive number in an environment variable: 0 if it is unset or empty, -1 if it is malformed.
define internal i64 @read_count(ptr %name) {
entry:
  %rest_at = alloca ptr
  %text = call ptr @getenv(ptr %name)
  %is_unset = icmp eq ptr %text, null
  br i1 %is_unset, label %unset, label %parse

unset:
  ret i64 0

parse:
  %number = call i64 @strtoll(ptr %text, ptr %rest_at, i32 10)
  %rest = load ptr, ptr %rest_at
  %rest_head = load i8, ptr %rest
  %is_whole = icmp eq i8 %rest_head, 0
  %is_positive = icmp sgt i64 %number, 0
  %is_valid = and i1 %is_whole, %is_positive
  %text_head = load i8, ptr %text
  %is_empty = icmp eq i8 %text_head, 0
  %otherwise = select i1 %is_empty, i64 0, i64 -1
  %count = select i1 %is_valid, i64 %number, i64 %otherwise
  ret i64 %count
}

; How many CPUs the calling thread can keep busy: those of its affinity, up to the process's quota.
; Reading the quota takes far longer than a launch, so a process does that once.
define i64 @treadle_usable_cpus() {
entry:
  %was_watching = load atomic i32, ptr @watches_forks acquire, align 4
  %is_first = icmp eq i32 %was_watching, 0
  br i1 %is_first, label %watch_forks, label %check_quota

watch_forks:
  ; Two threads may both get here, and the handler does no harm by running twice.
  call void @on_fork_in_child(ptr @forget_workers)
  store atomic i32 1, ptr @watches_forks release, align 4
  br label %check_quota

check_quota:
  %known = load atomic i64, ptr @quota monotonic, align 8
  %is_unknown = icmp eq i64 %known, 0
  br i1 %is_unknown, label %read, label %count

read:
  %fresh = call i64 @read_quota()
  store atomic i64 %fresh, ptr @quota monotonic, align 8
  br label %count

count:
  %quota = phi i64 [%known, %check_quota], [%fresh, %read]
  %allowed = call i64 @record_affinity()
  %cpus = call i64 @llvm.umin.i64(i64 %allowed, i64 %quota)
  ret i64 %cpus
}

; Sets the number of threads from TREADLE_NUM_THREADS, or else TVM_NUM_THREADS, or else the usable
; CPUs. A malformed variable counts as unset, but if it is ours this returns 1.
define i32 @treadle_pool_configure() {
  %cpus = call i64 @treadle_usable_cpus()
  %own_count = call i64 @read_count(ptr @variable_name)
  %tvm_count = call i64 @read_count(ptr @tvm_variable_name)
  %has_own = icmp sgt i64 %own_count, 0
  %has_tvm = icmp sgt i64 %tvm_count, 0
  %fallback = select i1 %has_tvm, i64 %tvm_count, i64 %cpus
  %requested = select i1 %has_own, i64 %own_count, i64 %fallback
  %is_malformed = icmp slt i64 %own_count, 0
  %status = zext i1 %is_malformed to i32
  %max_threads = load i64, ptr @max_threads
  %threads = call i64 @llvm.smin.i64(i64 %requested, i64 %max_threads)
  ; With more threads than CPUs, one that spins takes the CPU from one that has work.
  %is_crowded = icmp sgt i64 %threads, %cpus
  %full_spin_ns = load i64, ptr @full_spin_ns
  %spin_ns = select i1 %is_crowded, i64 0, i64 %full_spin_ns
  store atomic i64 %spin_ns, ptr @spin_ns monotonic, align 8
  store atomic i64 %threads, ptr @wanted_threads release, align 8
  ret i32 %status
}

; Copies the calling thread's affinity to @affinity, and returns how many CPUs it allows.
define internal i64 @record_affinity() {
entry:
  %mask = alloca [16 x i64]
  %error = call i32 @read_affinity(ptr %mask, i64 128)
  %is_known = icmp eq i32 %error, 0
  br i1 %is_known, label %compare, label %count_online

compare:
  %index = phi i64 [0, %entry], [%next_index, %advance]
  %cpus_before = phi i64 [0, %entry], [%cpus, %advance]
  %new_at = getelementptr i64, ptr %mask, i64 %index
  %old_at = getelementptr i64, ptr @affinity, i64 %index
  %new = load i64, ptr %new_at
  %old = load atomic i64, ptr %old_at monotonic, align 8
  %is_same = icmp eq i64 %new, %old
  br i1 %is_same, label %advance, label %record

record:
  store atomic i64 %new, ptr %old_at monotonic, align 8
  store atomic i32 1, ptr @affinity_is_stale release, align 4
  br label %advance

advance:
  %cpus_in_word = call i64 @llvm.ctpop.i64(i64 %new)
  %cpus = add i64 %cpus_before, %cpus_in_word
  %next_index = add i64 %index, 1
  %is_last = icmp eq i64 %next_index, 16
  br i1 %is_last, label %done, label %compare

done:
  ret i64 %cpus

count_online:
  %name = load i32, ptr @sc_nprocessors_onln
  %online = call i64 @sysconf(i32 %name)
  %at_least_one = call i64 @llvm.smax.i64(i64 %online, i64 1)
  ret i64 %at_least_one
}

; A forked child has no workers, and no thread that would end the launch in progress. Whatever is
; left in a slot, a held mutex included, is overwritten before the slot is used again.
; The child may also be moved to another control group.
define internal void @forget_workers() {
  store atomic i64 0, ptr @quota monotonic, align 8
  store i64 0, ptr @workers
  store i64 0, ptr @next_start_ns
  store atomic i32 0, ptr @busy release, align 4
  ret void
}


; ---- Waiting ----

define internal i64 @now_ns() {
  %time = alloca {i64, i64}
  %clock = load i32, ptr @clock_monotonic
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %fraction_at = getelementptr {i64, i64}, ptr %time, i64 0, i32 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction_at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

; Makes the thread of slot %self wait until the state at %state_at is %awaited.
;
; The store to `asleep` and the load of the state after it are sequentially consistent, as are the
; other thread's store to the state and its load of `asleep`. So one of them sees the other.
define internal void @await_state(ptr %self, ptr %state_at, i32 %awaited) {
entry:
  %asleep_at = getelementptr %Slot, ptr %self, i64 0, i32 4
  %mutex = getelementptr %Slot, ptr %self, i64 0, i32 7
  %condition = getelementptr %Slot, ptr %self, i64 0, i32 8
  br label %start_spinning

start_spinning:
  %started_ns = call i64 @now_ns()
  br label %poll

poll:
  %state = load atomic i32, ptr %state_at acquire, align 4
  %has_arrived = icmp eq i32 %state, %awaited
  br i1 %has_arrived, label %done, label %check_time

check_time:
  call void @relax()
  %now_ns = call i64 @now_ns()
  %elapsed_ns = sub i64 %now_ns, %started_ns
  %spin_ns = load atomic i64, ptr @spin_ns monotonic, align 8
  %may_spin = icmp slt i64 %elapsed_ns, %spin_ns
  br i1 %may_spin, label %spin, label %announce_sleep

spin:
  ; An idle worker gives way to other threads. The caller does not: it could lose a whole time
  ; slice just before its result is ready.
  %yield_after_ns = load i64, ptr @yield_after_ns
  %is_long = icmp sgt i64 %elapsed_ns, %yield_after_ns
  %is_worker = icmp ne ptr %self, @slots
  %gives_way = and i1 %is_long, %is_worker
  br i1 %gives_way, label %give_way, label %poll

give_way:
  call i32 @sched_yield()
  br label %poll

announce_sleep:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 1, ptr %asleep_at seq_cst, align 4
  %last_state = load atomic i32, ptr %state_at seq_cst, align 4
  %arrived_late = icmp eq i32 %last_state, %awaited
  br i1 %arrived_late, label %get_up, label %sleep

sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %get_up

get_up:
  ; A worker that woke too late for one launch spins again, to be in time for the next.
  store atomic i32 0, ptr %asleep_at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %start_spinning

done:
  ret void
}

; Stores a state, and wakes the thread of slot %waiter if it is asleep.
define internal void @publish_state(ptr %waiter, ptr %state_at, i32 %state) {
entry:
  store atomic i32 %state, ptr %state_at seq_cst, align 4
  %asleep_at = getelementptr %Slot, ptr %waiter, i64 0, i32 4
  %asleep = load atomic i32, ptr %asleep_at seq_cst, align 4
  %is_awake = icmp eq i32 %asleep, 0
  br i1 %is_awake, label %done, label %wake

wake:
  %mutex = getelementptr %Slot, ptr %waiter, i64 0, i32 7
  %condition = getelementptr %Slot, ptr %waiter, i64 0, i32 8
  call i32 @pthread_mutex_lock(ptr %mutex)
  ; Later launches need not signal again while the thread is waking.
  store atomic i32 0, ptr %asleep_at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done

done:
  ret void
}


; ---- Running iterations ----

; Runs what is left of the share of slot %self, then of every other share, until a task fails.
;
; A chunk is a fixed fraction of its distance from the nearer end of its share. So chunks grow from
; one iteration and shrink back to one: heavy iterations at either end go to different threads, a
; short share runs one iteration at a time, and a long one takes a logarithmic number of chunks.
; Claims need no ordering, because the states publish both the launch and the results.
define internal void @run_shares(ptr %self) {
entry:
  %closure_at = getelementptr %Launch, ptr @launch, i64 0, i32 1
  %threads_at = getelementptr %Launch, ptr @launch, i64 0, i32 2
  %status_at = getelementptr %Launch, ptr @launch, i64 0, i32 3
  %task = load ptr, ptr @launch
  %closure = load ptr, ptr %closure_at
  %threads = load i64, ptr %threads_at
  %slots_end = getelementptr %Slot, ptr @slots, i64 %threads
  ; More threads need finer chunks to balance heavy iterations: a quarter for two, down to a sixteenth.
  %uncapped_divisor = add i64 %threads, 2
  %divisor = call i64 @llvm.umin.i64(i64 %uncapped_divisor, i64 16)
  br label %open_share

open_share:
  %slot = phi ptr [%self, %entry], [%next_slot, %next_share]
  %share_begin_at = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %share_end_at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %share_begin = load i64, ptr %share_begin_at
  %share_end = load i64, ptr %share_end_at
  br label %check_status

check_status:
  %launch_status = load atomic i32, ptr %status_at monotonic, align 4
  %is_healthy = icmp eq i32 %launch_status, 0
  br i1 %is_healthy, label %look, label %done

look:
  %begin = load atomic i64, ptr %slot monotonic, align 8
  %is_drained = icmp eq i64 %begin, %share_end
  br i1 %is_drained, label %next_share, label %claim

claim:
  %behind = sub i64 %begin, %share_begin
  %ahead = sub i64 %share_end, %begin
  %distance = call i64 @llvm.umin.i64(i64 %behind, i64 %ahead)
  %fraction = udiv i64 %distance, %divisor
  %length = call i64 @llvm.umax.i64(i64 %fraction, i64 1)
  %end = add i64 %begin, %length
  %attempt = cmpxchg ptr %slot, i64 %begin, i64 %end monotonic monotonic
  %is_ours = extractvalue {i64, i1} %attempt, 1
  br i1 %is_ours, label %run, label %check_status

run:
  %status = call i32 %task(ptr %closure, i64 %begin, i64 %end)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %check_status, label %fail

fail:
  store atomic i32 %status, ptr %status_at monotonic, align 4
  br label %done

next_share:
  %following = getelementptr %Slot, ptr %slot, i64 1
  %wraps = icmp eq ptr %following, %slots_end
  %next_slot = select i1 %wraps, ptr @slots, ptr %following
  %is_back_home = icmp eq ptr %next_slot, %self
  br i1 %is_back_home, label %done, label %open_share

done:
  ret void
}


; ---- Workers ----

define internal ptr @worker_main(ptr %self) {
entry:
  %state_at = getelementptr %Slot, ptr %self, i64 0, i32 3
  br label %idle

idle:
  call void @await_state(ptr %self, ptr %state_at, i32 1)
  ; From invited to working, unless the caller has withdrawn the invitation.
  %attempt = cmpxchg ptr %state_at, i32 1, i32 2 acquire monotonic
  %accepted = extractvalue {i32, i1} %attempt, 1
  br i1 %accepted, label %read_task, label %idle

read_task:
  %task = load ptr, ptr @launch
  %must_end = icmp eq ptr %task, null
  br i1 %must_end, label %end, label %work

end:
  ret ptr null

work:
  %float_mode_at = getelementptr %Launch, ptr @launch, i64 0, i32 4
  call void @load_float_mode(ptr %float_mode_at)
  call void @run_shares(ptr %self)
  call void @publish_state(ptr @slots, ptr %state_at, i32 0)
  br label %idle
}

define internal void @reset_slot(ptr %slot) {
  %state_at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %asleep_at = getelementptr %Slot, ptr %slot, i64 0, i32 4
  %mutex = getelementptr %Slot, ptr %slot, i64 0, i32 7
  %condition = getelementptr %Slot, ptr %slot, i64 0, i32 8
  store i32 0, ptr %state_at
  store i32 0, ptr %asleep_at
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

; Starts workers until there are %wanted threads, the caller included, or the system refuses.
; Returns how many of the wanted threads there are.
define internal i64 @start_workers(i64 %wanted) {
entry:
  %attributes = alloca [16 x i64]
  br label %count

count:
  %workers = load i64, ptr @workers
  %threads = add i64 %workers, 1
  %is_enough = icmp sge i64 %threads, %wanted
  br i1 %is_enough, label %done, label %check_time

check_time:
  %now_ns = call i64 @now_ns()
  %next_start_ns = load i64, ptr @next_start_ns
  %is_too_soon = icmp slt i64 %now_ns, %next_start_ns
  br i1 %is_too_soon, label %done, label %check_first

check_first:
  %is_first = icmp eq i64 %workers, 0
  br i1 %is_first, label %prepare_caller, label %start

prepare_caller:
  call void @reset_slot(ptr @slots)
  br label %start

start:
  %slot = getelementptr %Slot, ptr @slots, i64 %threads
  %thread_at = getelementptr %Slot, ptr %slot, i64 0, i32 5
  call void @reset_slot(ptr %slot)
  %stack_bytes = load i64, ptr @stack_bytes
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 %stack_bytes)
  %error = call i32 @pthread_create(ptr %thread_at, ptr %attributes, ptr @worker_main, ptr %slot)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %has_started = icmp eq i32 %error, 0
  br i1 %has_started, label %enrol, label %back_off

enrol:
  store i64 %threads, ptr @workers
  ; The worker inherits this thread's mask, and another thread may have configured the pool.
  atomicrmw or ptr @affinity_is_stale, i32 1 monotonic
  br label %count

back_off:
  ; A failed pthread_create is too slow to repeat at every launch, but the shortage may pass.
  %retry_after_ns = load i64, ptr @retry_after_ns
  %retry_ns = add i64 %now_ns, %retry_after_ns
  store i64 %retry_ns, ptr @next_start_ns
  br label %done

done:
  %available = call i64 @llvm.smin.i64(i64 %threads, i64 %wanted)
  ret i64 %available
}

; Ends the workers for good, ahead of the unloading of their code. Later loops run on their callers.
; If a launch is in progress then the process is exiting around it, and there is nothing to do.
define internal void @end_workers() {
entry:
  %was_busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %is_ours = icmp eq i32 %was_busy, 0
  br i1 %is_ours, label %count, label %done

count:
  %workers = load i64, ptr @workers
  %is_alone = icmp eq i64 %workers, 0
  br i1 %is_alone, label %done, label %invite

invite:
  store ptr null, ptr @launch
  %threads = add i64 %workers, 1
  call void @invite_workers(i64 %threads)
  br label %join

join:
  %index = phi i64 [1, %invite], [%next_index, %join]
  %thread_at = getelementptr %Slot, ptr @slots, i64 %index, i32 5
  %thread = load ptr, ptr %thread_at
  call i32 @pthread_join(ptr %thread, ptr null)
  %next_index = add i64 %index, 1
  %is_last = icmp eq i64 %next_index, %threads
  br i1 %is_last, label %done, label %join

done:
  ret void
}

; Gives every worker the configured affinity. If that changes meanwhile, it is marked stale again.
;
; While there is a CPU for each thread, the workers keep off the caller's. The kernel often wakes a
; thread on the CPU of its waker, and leaves the two to share it for many launches.
define internal void @confine_workers() {
entry:
  %mask = alloca [16 x i64]
  %spin_ns = load atomic i64, ptr @spin_ns monotonic, align 8
  %wanted = load atomic i64, ptr @wanted_threads monotonic, align 8
  %is_roomy = icmp sgt i64 %spin_ns, 0
  %has_company = icmp sgt i64 %wanted, 1
  %keeps_apart = and i1 %is_roomy, %has_company
  %own_cpu = call i32 @current_cpu()
  %avoided = select i1 %keeps_apart, i32 %own_cpu, i32 -1
  %avoided_before = load i32, ptr @avoided_cpu
  %has_moved = icmp ne i32 %avoided, %avoided_before
  %stale = atomicrmw xchg ptr @affinity_is_stale, i32 0 acquire
  %is_stale = icmp ne i32 %stale, 0
  %must_change = or i1 %is_stale, %has_moved
  %workers = load i64, ptr @workers
  br i1 %must_change, label %prepare, label %done

prepare:
  store i32 %avoided, ptr @avoided_cpu
  call void @llvm.memcpy.p0.p0.i64(ptr %mask, ptr @affinity, i64 128, i1 false)
  %is_in_mask = icmp ult i32 %avoided, 1024
  br i1 %is_in_mask, label %exclude, label %loop

exclude:
  %cpu = zext i32 %avoided to i64
  %word_index = lshr i64 %cpu, 6
  %bit_index = and i64 %cpu, 63
  %bit = shl i64 1, %bit_index
  %other_bits = xor i64 %bit, -1
  %word_at = getelementptr i64, ptr %mask, i64 %word_index
  %word = load i64, ptr %word_at
  %without = and i64 %word, %other_bits
  store i64 %without, ptr %word_at
  br label %loop

loop:
  %index = phi i64 [%workers, %prepare], [%workers, %exclude], [%next_index, %confine]
  %is_caller = icmp eq i64 %index, 0
  br i1 %is_caller, label %done, label %confine

confine:
  %thread_at = getelementptr %Slot, ptr @slots, i64 %index, i32 5
  %thread = load ptr, ptr %thread_at
  call void @write_affinity(ptr %thread, ptr %mask, i64 128)
  %next_index = sub i64 %index, 1
  br label %loop

done:
  ret void
}


; ---- Launching ----

; Calls `i32 task(ptr closure, i64 begin, i64 end)` on disjoint, non-empty ranges that cover
; [0, count), and returns 0. If a task fails, the rest may be skipped, and its status is returned
; once no task is running.
define i32 @treadle_parallel_for(ptr %task, ptr %closure, i64 %count) {
entry:
  %is_empty = icmp sle i64 %count, 0
  br i1 %is_empty, label %nothing, label %check_configured

nothing:
  ret i32 0

check_configured:
  %configured_threads = load atomic i64, ptr @wanted_threads acquire, align 8
  %is_configured = icmp ne i64 %configured_threads, 0
  br i1 %is_configured, label %take_pool, label %configure

configure:
  call i32 @treadle_pool_configure()
  br label %take_pool

take_pool:
  ; The pool is busy when another thread is launching, or when this call comes from a task.
  %was_busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %is_ours = icmp eq i32 %was_busy, 0
  br i1 %is_ours, label %gather, label %run_alone

gather:
  %wanted = load atomic i64, ptr @wanted_threads monotonic, align 8
  %useful = call i64 @llvm.smin.i64(i64 %wanted, i64 %count)
  %threads = call i64 @start_workers(i64 %useful)
  call void @confine_workers()
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %leave_pool, label %run_together

leave_pool:
  store atomic i32 0, ptr @busy release, align 4
  br label %run_alone

run_alone:
  %own_status = call i32 %task(ptr %closure, i64 0, i64 %count)
  ret i32 %own_status

run_together:
  %closure_at = getelementptr %Launch, ptr @launch, i64 0, i32 1
  %threads_at = getelementptr %Launch, ptr @launch, i64 0, i32 2
  %status_at = getelementptr %Launch, ptr @launch, i64 0, i32 3
  %float_mode_at = getelementptr %Launch, ptr @launch, i64 0, i32 4
  call void @save_float_mode(ptr %float_mode_at)
  store ptr %task, ptr @launch
  store ptr %closure, ptr %closure_at
  store i64 %threads, ptr %threads_at
  store i32 0, ptr %status_at
  call void @deal_shares(i64 %threads, i64 %count)
  call void @invite_workers(i64 %threads)
  call void @run_shares(ptr @slots)
  call void @dismiss_workers(i64 %threads)
  %status = load i32, ptr %status_at
  store atomic i32 0, ptr @busy release, align 4
  ret i32 %status
}

; Cuts [0, count) into shares whose lengths differ by at most one.
define internal void @deal_shares(i64 %threads, i64 %count) {
entry:
  %short_length = udiv i64 %count, %threads
  %long_shares = urem i64 %count, %threads
  br label %deal

deal:
  %index = phi i64 [0, %entry], [%next_index, %deal]
  %begin = phi i64 [0, %entry], [%end, %deal]
  %is_long = icmp ult i64 %index, %long_shares
  %extra = zext i1 %is_long to i64
  %length = add i64 %short_length, %extra
  %end = add i64 %begin, %length
  %next_at = getelementptr %Slot, ptr @slots, i64 %index, i32 0
  %begin_at = getelementptr %Slot, ptr @slots, i64 %index, i32 1
  %end_at = getelementptr %Slot, ptr @slots, i64 %index, i32 2
  store i64 %begin, ptr %next_at
  store i64 %begin, ptr %begin_at
  store i64 %end, ptr %end_at
  %next_index = add i64 %index, 1
  %is_last = icmp eq i64 %next_index, %threads
  br i1 %is_last, label %done, label %deal

done:
  ret void
}

define internal void @invite_workers(i64 %threads) {
entry:
  br label %invite

invite:
  %index = phi i64 [1, %entry], [%next_index, %invite]
  %slot = getelementptr %Slot, ptr @slots, i64 %index
  %state_at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  call void @publish_state(ptr %slot, ptr %state_at, i32 1)
  %next_index = add i64 %index, 1
  %is_last = icmp eq i64 %next_index, %threads
  br i1 %is_last, label %done, label %invite

done:
  ret void
}

; Withdraws the invitations that are still open, and waits for the workers that accepted theirs.
define internal void @dismiss_workers(i64 %threads) {
entry:
  br label %withdraw

withdraw:
  %index = phi i64 [1, %entry], [%next_index, %advance]
  %state_at = getelementptr %Slot, ptr @slots, i64 %index, i32 3
  ; From invited to idle. Finding the worker idle already acquires what its tasks wrote.
  %attempt = cmpxchg ptr %state_at, i32 1, i32 0 acquire acquire
  %state = extractvalue {i32, i1} %attempt, 0
  %is_working = icmp eq i32 %state, 2
  br i1 %is_working, label %wait, label %advance

wait:
  call void @await_state(ptr @slots, ptr %state_at, i32 0)
  br label %advance

advance:
  %next_index = add i64 %index, 1
  %is_last = icmp eq i64 %next_index, %threads
  br i1 %is_last, label %done, label %withdraw

done:
  ret void
}
