; The thread pool, over pthreads.
;
; A parallel loop is cut into one range per thread. Each thread takes chunks from its own range and
; then from the others', so work stays with the same core from call to call, and a thread that is
; late or missing costs only its help. That also makes a failed pthread_create harmless.
;
;   100 iterations on 2 threads, in chunks of 3 (a sixteenth of a range):
;   thread 0    [0, 3) [3, 6) ... [48, 50), and then from thread 1's range: [92, 95) [98, 100)
;   thread 1    wakes late: [50, 53) ... [89, 92) [95, 98)
;
; This is affinity scheduling (Markatos and LeBlanc, "Using processor affinity in loop scheduling on
; shared-memory multiprocessors", 1994), a form of work stealing that needs only one atomic counter
; for each range.
;
; Workers join a loop through @gate. The caller opens it, works, closes it, and waits only for those
; who got in: never for a sleeper to wake.
;
; A library that has threads of its own, as PyTorch has OpenMP's, keeps them spinning between its
; loops, where they would take the cores from ours. While @team is set, they are the workers instead.
;
; Each thread has a floating-point mode of its own, which says how to round and whether to flush
; denormals. Workers take the caller's for each loop, so that no result depends on who computed it.
; The functions for that, and @relax, are in the file of each architecture.

%Range = type { i64, i64, [14 x i64] }          ; next, stop, padding to its own cache lines

@busy = internal global i32 0, align 128        ; held by the one caller that is using the pool
@started = internal global i64 0                ; workers so far
@gate = internal global i64 0, align 128        ; loop number << 32 | open << 31 | workers inside
@task = internal global ptr null, align 128
@context = internal global ptr null
@threads = internal global i64 0
@chunk = internal global i64 0
@mode = internal global i64 0
@ranges = internal global [256 x %Range] zeroinitializer, align 128
@sleepers = internal global i32 0, align 128
@team = internal global ptr null                ; GOMP_parallel
@numbering = internal global ptr null           ; omp_get_thread_num
@mutex = internal global [128 x i8] zeroinitializer, align 64
@wake = internal global [128 x i8] zeroinitializer, align 64

; Call once at the start, and again in the child of a fork, where the workers are gone.
define void @tilewright_reset_pool() nounwind {
  store i32 0, ptr @busy
  store i64 0, ptr @started
  store i64 0, ptr @gate
  store i32 0, ptr @sleepers
  store ptr null, ptr @team
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wake, ptr null)
  ret void
}

; A null team means our own workers. Either does any loop, so callers need not take turns.
define void @tilewright_use_team(ptr %team, ptr %numbering) nounwind {
  store atomic ptr %numbering, ptr @numbering monotonic, align 8
  store atomic ptr %team, ptr @team release, align 8
  ret void
}

; Calls task(context, start, stop, thread) on parts of [start, stop), with thread < limit.
; If another caller has the pool, this one does its own work alone.
define void @tilewright_parallel_for(ptr %task, ptr %context, i64 %start, i64 %stop, i64 %limit) nounwind {
entry:
  %count = sub i64 %stop, %start
  %threads = call i64 @llvm.smin.i64(i64 %limit, i64 %count)
  %shared = icmp sgt i64 %threads, 1
  br i1 %shared, label %claim, label %alone
claim:
  %taken = atomicrmw xchg ptr @busy, i32 1 acquire
  %free = icmp eq i32 %taken, 0
  br i1 %free, label %publish, label %alone
alone:
  call void %task(ptr %context, i64 %start, i64 %stop, i64 0)
  ret void
publish:
  store ptr %task, ptr @task
  store ptr %context, ptr @context
  store i64 %threads, ptr @threads
  %mode = call i64 @float_mode()
  store i64 %mode, ptr @mode
  %share = udiv i64 %count, %threads
  %sixteenth = lshr i64 %share, 4
  %chunk = call i64 @llvm.smax.i64(i64 %sixteenth, i64 1)
  store i64 %chunk, ptr @chunk
  %extra = urem i64 %count, %threads
  br label %divide
divide:
  %thread = phi i64 [0, %publish], [%following, %divide]
  %first = phi i64 [%start, %publish], [%end, %divide]
  %longer = icmp ult i64 %thread, %extra
  %one = zext i1 %longer to i64
  %length = add i64 %share, %one
  %end = add i64 %first, %length
  %next.at = getelementptr %Range, ptr @ranges, i64 %thread, i32 0
  %stop.at = getelementptr %Range, ptr @ranges, i64 %thread, i32 1
  store i64 %first, ptr %next.at
  store i64 %end, ptr %stop.at
  %following = add i64 %thread, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %divide, label %choose
choose:
  %team = load atomic ptr, ptr @team acquire, align 8
  %lent = icmp ne ptr %team, null
  br i1 %lent, label %borrow, label %open
borrow:
  ; With 0 the team has its usual size. OpenMP would end the threads that a smaller one left out.
  call void %team(ptr @member, ptr null, i32 0, i32 0)
  br label %done
open:
  call void @start_workers(i64 %threads)
  atomicrmw add ptr @gate, i64 u0x180000000 seq_cst
  %sleepers = load atomic i32, ptr @sleepers seq_cst, align 4
  %asleep = icmp ne i32 %sleepers, 0
  br i1 %asleep, label %rouse, label %help
rouse:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wake)
  br label %help
help:
  call void @work(i64 0)
  atomicrmw sub ptr @gate, i64 u0x80000000 seq_cst
  br label %wait
wait:
  %spins = phi i64 [0, %help], [%spun, %pause]
  %gate = load atomic i64, ptr @gate acquire, align 8
  %inside = trunc i64 %gate to i32
  %empty = icmp eq i32 %inside, 0
  br i1 %empty, label %done, label %pause
pause:
  %spun = call i64 @spin(i64 %spins)
  br label %wait
done:
  store atomic i32 0, ptr @busy release, align 4
  ret void
}

define internal void @start_workers(i64 %threads) nounwind {
entry:
  %handle = alloca i64
  br label %count
count:
  %started = load i64, ptr @started
  %id = add i64 %started, 1
  %short = icmp ult i64 %id, %threads
  br i1 %short, label %create, label %done
create:
  %argument = inttoptr i64 %id to ptr
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %argument)
  %created = icmp eq i32 %error, 0
  br i1 %created, label %note, label %done
note:
  store i64 %id, ptr @started
  br label %count
done:
  ret void
}

define internal void @work(i64 %self) nounwind {
entry:
  %task = load ptr, ptr @task
  %context = load ptr, ptr @context
  %threads = load i64, ptr @threads
  %chunk = load i64, ptr @chunk
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%more, %exhausted]
  %turn = add i64 %self, %visited
  %owner = urem i64 %turn, %threads
  %next.at = getelementptr %Range, ptr @ranges, i64 %owner, i32 0
  %stop.at = getelementptr %Range, ptr @ranges, i64 %owner, i32 1
  %stop = load i64, ptr %stop.at
  br label %take
take:
  %first = atomicrmw add ptr %next.at, i64 %chunk monotonic
  %got = icmp slt i64 %first, %stop
  br i1 %got, label %run, label %exhausted
run:
  %full = add i64 %first, %chunk
  %end = call i64 @llvm.smin.i64(i64 %full, i64 %stop)
  call void %task(ptr %context, i64 %first, i64 %end, i64 %self)
  br label %take
exhausted:
  %more = add i64 %visited, 1
  %again = icmp ult i64 %more, %threads
  br i1 %again, label %visit, label %done
done:
  ret void
}

; A worker's part of the loop, if there is a range for it.
define internal void @help(i64 %self) nounwind {
entry:
  %threads = load i64, ptr @threads
  %wanted = icmp ult i64 %self, %threads
  br i1 %wanted, label %compare, label %done
compare:
  %mode = load i64, ptr @mode
  %own = call i64 @float_mode()
  %alike = icmp eq i64 %mode, %own
  br i1 %alike, label %run, label %adopt
run:
  call void @work(i64 %self)
  br label %done
adopt:
  call void @set_float_mode(i64 %mode)
  call void @work(i64 %self)
  call void @set_float_mode(i64 %own)
  br label %done
done:
  ret void
}

define internal void @member(ptr %unused) nounwind {
  %numbering = load atomic ptr, ptr @numbering monotonic, align 8
  %number = call i32 %numbering()
  %self = zext i32 %number to i64
  call void @help(i64 %self)
  ret void
}

define internal ptr @worker(ptr %argument) nounwind {
entry:
  %self = ptrtoint ptr %argument to i64
  br label %idle
idle:
  %seen = phi i64 [-1, %entry], [%number, %try], [%number, %leave]
  call void @await_loop(i64 %seen)
  br label %try
try:
  %gate = load atomic i64, ptr @gate monotonic, align 8
  %number = lshr i64 %gate, 32
  %low = trunc i64 %gate to i32
  %open = icmp slt i32 %low, 0
  br i1 %open, label %enter, label %idle
enter:
  %entered = add i64 %gate, 1
  %swap = cmpxchg ptr @gate, i64 %gate, i64 %entered acquire monotonic
  %in = extractvalue { i64, i1 } %swap, 1
  br i1 %in, label %inside, label %try
inside:
  call void @help(i64 %self)
  br label %leave
leave:
  atomicrmw sub ptr @gate, i64 1 release
  br label %idle
}

; Returns once the loop number is no longer %seen. Spins for a few hundred microseconds, then sleeps.
define internal void @await_loop(i64 %seen) nounwind {
entry:
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [%spun, %pause]
  %same = call i1 @is_current(i64 %seen)
  br i1 %same, label %pause, label %done
pause:
  %spun = call i64 @spin(i64 %spins)
  %patient = icmp ult i64 %spun, 10000
  br i1 %patient, label %poll, label %lock
lock:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i32 1 seq_cst
  br label %check
check:
  %still = call i1 @is_current(i64 %seen)
  br i1 %still, label %sleep, label %unlock
sleep:
  call i32 @pthread_cond_wait(ptr @wake, ptr @mutex)
  br label %check
unlock:
  atomicrmw sub ptr @sleepers, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %done
done:
  ret void
}

define internal i1 @is_current(i64 %number) nounwind {
  %gate = load atomic i64, ptr @gate seq_cst, align 8
  %current = lshr i64 %gate, 32
  %same = icmp eq i64 %current, %number
  ret i1 %same
}

; One turn of a busy wait. Now and then it yields, in case the thread that we wait for needs this core.
define internal i64 @spin(i64 %spins) nounwind {
entry:
  call void @relax()
  %spun = add i64 %spins, 1
  %phase = and i64 %spun, 511
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret i64 %spun
}

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
