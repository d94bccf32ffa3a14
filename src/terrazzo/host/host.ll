; The services of a program's context on the CPU: a thread pool and a workspace arena.
; They need only POSIX threads, so Linux and macOS share one path. threads.py and context.py mirror the types.

%pool = type {
  i64, [15 x i64],  ; 0  state: generation << 32 | OPEN | the number of workers inside the job
  ptr,              ; 2  job
  i64,              ; 3  threads, the caller's included
  i64,              ; 4  started workers
  i64,              ; 5  busy: a caller owns the workers
  i64,              ; 6  sleeping workers
  i64,              ; 7  retired: the workers are to end
  ptr,              ; 8  GOMP_parallel, if another library's OpenMP threads are shared
  ptr,              ; 9  omp_get_max_threads, if its setting is followed
  [16 x i64],       ; 10 mutex
  [16 x i64],       ; 11 condition variable
  i64,              ; 12 the time until which OpenMP's threads are avoided, after stalls
  i64,              ; 13 the length of that back-off
  i64               ; 14 the time at which OpenMP's stalls so far are forgiven
}
; next, padding, context, task, data, count, chunk, the longest time that one thread spent on it
%job = type { i64, [15 x i64], ptr, ptr, ptr, i64, i64, i64 }
%host = type {
  %context,
  ptr,  ; 1  where the current pool's address is kept
  ptr,  ; 2  the arena
  i64,  ; 3  its size
  i64,  ; 4  bytes asked for in this call
  ptr   ; 5  blocks that did not fit, each starting with the address of the next
}

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)

define i64 @terrazzo_swap_float_mode(i64 %mode) #0 {
  %old = call i64 @swap_float_mode(i64 %mode)
  ret i64 %old
}

define internal ptr @pass_gate(ptr %gate) #0 {
  call i32 @pthread_mutex_lock(ptr %gate)
  call i32 @pthread_mutex_unlock(ptr %gate)
  ret ptr null
}

; How many more threads, up to `wanted`, the system lets this process have at once. `gate` is a free mutex.
define internal i64 @spare_threads(ptr %gate, i64 %wanted) #0 {
entry:
  %ids = alloca i64, i64 %wanted
  call i32 @pthread_mutex_lock(ptr %gate)
  br label %next
next:
  %count = phi i64 [0, %entry], [%more, %create]
  %short = icmp slt i64 %count, %wanted
  br i1 %short, label %create, label %open
create:
  %new.at = getelementptr i64, ptr %ids, i64 %count
  %error = call i32 @pthread_create(ptr %new.at, ptr null, ptr @pass_gate, ptr %gate)
  %more = add i64 %count, 1
  %created = icmp eq i32 %error, 0
  br i1 %created, label %next, label %open
open:
  call i32 @pthread_mutex_unlock(ptr %gate)
  br label %collect
collect:
  %joined = phi i64 [0, %open], [%following, %join]
  %left = icmp slt i64 %joined, %count
  br i1 %left, label %join, label %done
join:
  %id.at = getelementptr i64, ptr %ids, i64 %joined
  %id = load i64, ptr %id.at
  call i32 @pthread_join(i64 %id, ptr null)
  %following = add i64 %joined, 1
  br label %collect
done:
  ret i64 %count
}

; Under a limit on memory or processes, the pool takes at most half of the threads that are left, and none of
; OpenMP's: GNU OpenMP ends the process when it is refused one.
define void @terrazzo_pool_init(ptr %pool) #0 {
entry:
  %threads.at = getelementptr %pool, ptr %pool, i32 0, i32 3
  %openmp.at = getelementptr %pool, ptr %pool, i32 0, i32 8
  %mutex = getelementptr %pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %pool, ptr %pool, i32 0, i32 11
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %threads = load i64, ptr %threads.at
  %helpers = sub i64 %threads, 1
  %twice = shl i64 %helpers, 1
  %spare = call i64 @spare_threads(ptr %mutex, i64 %twice)
  %limited = icmp slt i64 %spare, %twice
  br i1 %limited, label %shrink, label %done
shrink:
  %half = lshr i64 %spare, 1
  %fewer = add i64 %half, 1
  store i64 %fewer, ptr %threads.at
  store ptr null, ptr %openmp.at
  br label %done
done:
  ret void
}

define internal void @wake(ptr %pool) #0 {
  %mutex = getelementptr %pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %pool, ptr %pool, i32 0, i32 11
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
}

; A job in flight still ends, since its caller takes whatever work the workers leave.
define void @terrazzo_pool_retire(ptr %pool) #0 {
  %retired = getelementptr %pool, ptr %pool, i32 0, i32 7
  store atomic i64 1, ptr %retired seq_cst, align 8
  call void @wake(ptr %pool)
  ret void
}

define internal ptr @pool_of(ptr %context) #0 {
  %field = getelementptr %host, ptr %context, i32 0, i32 1
  %holder = load ptr, ptr %field
  %pool = load atomic ptr, ptr %holder acquire, align 8
  ret ptr %pool
}

define internal i64 @threads_of(ptr %pool) #0 {
entry:
  %threads.at = getelementptr %pool, ptr %pool, i32 0, i32 3
  %threads = load i64, ptr %threads.at
  %ask.at = getelementptr %pool, ptr %pool, i32 0, i32 9
  %ask = load ptr, ptr %ask.at
  %own = icmp eq ptr %ask, null
  br i1 %own, label %fixed, label %follow
fixed:
  ret i64 %threads
follow:
  %theirs = call i32 %ask()
  %wide = sext i32 %theirs to i64
  %fewer = call i64 @llvm.smin.i64(i64 %threads, i64 %wide)
  ret i64 %fewer
}

define i64 @terrazzo_workers(ptr %context) #0 {
  %pool = call ptr @pool_of(ptr %context)
  %threads = call i64 @threads_of(ptr %pool)
  ret i64 %threads
}

; Takes chunks of the job until none is left, or one has failed.
define internal void @drain(ptr %job) #0 {
entry:
  %context.at = getelementptr %job, ptr %job, i32 0, i32 2
  %task.at = getelementptr %job, ptr %job, i32 0, i32 3
  %data.at = getelementptr %job, ptr %job, i32 0, i32 4
  %count.at = getelementptr %job, ptr %job, i32 0, i32 5
  %chunk.at = getelementptr %job, ptr %job, i32 0, i32 6
  %context = load ptr, ptr %context.at
  %task = load ptr, ptr %task.at
  %data = load ptr, ptr %data.at
  %count = load i64, ptr %count.at
  %chunk = load i64, ptr %chunk.at
  %status.at = getelementptr %context, ptr %context, i32 0, i32 $STATUS_FIELD
  br label %take
take:
  %begin = atomicrmw add ptr %job, i64 %chunk monotonic
  %status = load atomic i64, ptr %status.at monotonic, align 8
  %left = icmp slt i64 %begin, %count
  %fine = icmp eq i64 %status, 0
  %go = and i1 %left, %fine
  br i1 %go, label %run, label %done
run:
  %limit = add i64 %begin, %chunk
  %end = call i64 @llvm.smin.i64(i64 %limit, i64 %count)
  call i32 %task(ptr %context, ptr %data, i64 %begin, i64 %end)
  br label %take
done:
  ret void
}

; A worker spins for a while after each job, then sleeps. It enters a job only while that is open,
; so a worker that is slow to wake never holds up the caller.
define internal ptr @work(ptr %pool) #0 {
entry:
  %job.at = getelementptr %pool, ptr %pool, i32 0, i32 2
  %sleepers = getelementptr %pool, ptr %pool, i32 0, i32 6
  %retired.at = getelementptr %pool, ptr %pool, i32 0, i32 7
  %mutex = getelementptr %pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %pool, ptr %pool, i32 0, i32 11
  br label %watch
watch:
  %seen = phi i64 [-1, %entry], [%seen, %spin], [%seen, %enter], [%generation, %changed], [%generation, %help], [%seen, %woken]
  %spins = phi i64 [0, %entry], [%spun, %spin], [0, %enter], [0, %changed], [0, %help], [0, %woken]
  %state = load atomic i64, ptr %pool acquire, align 8
  %generation = lshr i64 %state, 32
  %same = icmp eq i64 %generation, %seen
  br i1 %same, label %spin, label %changed
changed:
  %flag = and i64 %state, $OPEN
  %open = icmp ne i64 %flag, 0
  br i1 %open, label %enter, label %watch
enter:
  %joined = add i64 %state, 1
  %pair = cmpxchg ptr %pool, i64 %state, i64 %joined acquire monotonic
  %inside = extractvalue {i64, i1} %pair, 1
  br i1 %inside, label %help, label %watch
help:
  %job = load ptr, ptr %job.at
  call void @drain(ptr %job)
  atomicrmw sub ptr %pool, i64 1 release
  br label %watch
spin:
  $SPIN_HINT
  %spun = add i64 %spins, 1
  %patient = icmp ult i64 %spun, $SPINS
  br i1 %patient, label %watch, label %tired
tired:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  %latest = load atomic i64, ptr %pool seq_cst, align 8
  %retired = load atomic i64, ptr %retired.at seq_cst, align 8
  %latest.generation = lshr i64 %latest, 32
  %idle = icmp eq i64 %latest.generation, %seen
  %wanted = icmp eq i64 %retired, 0
  %rest = and i1 %idle, %wanted
  br i1 %rest, label %sleep, label %woken
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %woken
woken:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br i1 %wanted, label %watch, label %end
end:
  ret ptr null
}

; If the system refuses a thread, the job runs on those that exist.
define internal void @start_workers(ptr %pool, i64 %wanted) #0 {
entry:
  %thread.at = alloca i64
  %started.at = getelementptr %pool, ptr %pool, i32 0, i32 4
  br label %next
next:
  %started = load i64, ptr %started.at
  %short = icmp slt i64 %started, %wanted
  br i1 %short, label %create, label %done
create:
  %error = call i32 @pthread_create(ptr %thread.at, ptr null, ptr @work, ptr %pool)
  %created = icmp eq i32 %error, 0
  br i1 %created, label %count, label %done
count:
  %thread = load i64, ptr %thread.at
  call i32 @pthread_detach(i64 %thread)
  %more = add i64 %started, 1
  store i64 %more, ptr %started.at
  br label %next
done:
  ret void
}

define internal void @run_on_workers(ptr %pool, ptr %job) #0 {
entry:
  %job.at = getelementptr %pool, ptr %pool, i32 0, i32 2
  %sleepers.at = getelementptr %pool, ptr %pool, i32 0, i32 6
  store ptr %job, ptr %job.at
  atomicrmw add ptr %pool, i64 $NEXT_GENERATION_AND_OPEN seq_cst
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %all.awake = icmp eq i64 %sleepers, 0
  br i1 %all.awake, label %share, label %rouse
rouse:
  call void @wake(ptr %pool)
  br label %share
share:
  call void @drain(ptr %job)
  atomicrmw sub ptr %pool, i64 $OPEN seq_cst
  br label %wait
wait:
  %spins = phi i64 [0, %share], [%spun, %spin], [%spins, %yield]
  %state = load atomic i64, ptr %pool acquire, align 8
  %inside = trunc i64 %state to i32
  %finished = icmp eq i32 %inside, 0
  br i1 %finished, label %done, label %spin
spin:
  $SPIN_HINT
  %spun = add i64 %spins, 1
  %patient = icmp ult i64 %spun, $SPINS
  br i1 %patient, label %wait, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
done:
  ret void
}

define internal void @drain_and_time(ptr %job) #0 {
  %longest = getelementptr %job, ptr %job, i32 0, i32 7
  %start = call i64 @nanoseconds(i32 $MONOTONIC)
  call void @drain(ptr %job)
  %end = call i64 @nanoseconds(i32 $MONOTONIC)
  %spent = sub i64 %end, %start
  atomicrmw max ptr %longest, i64 %spent monotonic
  ret void
}

; Runs the job on OpenMP's threads, or returns false during a back-off. OpenMP waits for every thread of its
; team, even for one that is not running, so on busy cores each job costs a time slice. A stray stall is cheaper
; than two pools on the same cores, so only stalls that come faster than they are forgiven start a back-off.
; It doubles while they recur.
define internal i1 @run_on_openmp(ptr %pool, ptr %openmp, ptr %job, i64 %threads) #0 {
entry:
  %until.at = getelementptr %pool, ptr %pool, i32 0, i32 12
  %backoff.at = getelementptr %pool, ptr %pool, i32 0, i32 13
  %forgiven.at = getelementptr %pool, ptr %pool, i32 0, i32 14
  %longest.at = getelementptr %job, ptr %job, i32 0, i32 7
  %until = load atomic i64, ptr %until.at monotonic, align 8
  %start = call i64 @nanoseconds(i32 $MONOTONIC)
  %avoided = icmp slt i64 %start, %until
  br i1 %avoided, label %decline, label %run
run:
  store i64 0, ptr %longest.at
  %team = trunc i64 %threads to i32
  call void %openmp(ptr @drain_and_time, ptr %job, i32 %team, i32 0)
  %end = call i64 @nanoseconds(i32 $MONOTONIC)
  %longest = load i64, ptr %longest.at
  %elapsed = sub i64 %end, %start
  %stall = sub i64 %elapsed, %longest
  %stalled = icmp sgt i64 %stall, $STALL_NS
  br i1 %stalled, label %charge, label %done
charge:
  %earlier = load atomic i64, ptr %forgiven.at monotonic, align 8
  %from = call i64 @llvm.smax.i64(i64 %earlier, i64 %start)
  %cost = mul i64 %stall, $TIME_PER_STALL
  %forgiven = add i64 %from, %cost
  store atomic i64 %forgiven, ptr %forgiven.at monotonic, align 8
  %debt = sub i64 %forgiven, %end
  %excessive = icmp sgt i64 %debt, $MAX_DEBT_NS
  br i1 %excessive, label %back.off, label %done
back.off:
  %last = load atomic i64, ptr %backoff.at monotonic, align 8
  %calm = sub i64 %start, %until
  %doubled = shl i64 %last, 1
  %left = sub i64 %doubled, %calm  ; time without stalls wears it off
  %least = mul i64 %debt, $BACKOFF_PER_DEBT
  %longer = call i64 @llvm.smax.i64(i64 %left, i64 %least)
  %backoff = call i64 @llvm.smin.i64(i64 %longer, i64 $MAX_BACKOFF_NS)
  %later = add i64 %end, %backoff
  store atomic i64 %backoff, ptr %backoff.at monotonic, align 8
  store atomic i64 %later, ptr %until.at monotonic, align 8
  br label %done
done:
  ret i1 true
decline:
  ret i1 false
}

define void @terrazzo_parallel_for(ptr %context, ptr %task, ptr %data, i64 %count) #0 {
entry:
  %job = alloca %job, align 128
  switch i64 %count, label %several [i64 0, label %done  i64 1, label %alone]
several:
  %pool = call ptr @pool_of(ptr %context)  ; read once: another thread may replace it
  %threads = call i64 @threads_of(ptr %pool)
  %single = icmp sle i64 %threads, 1
  br i1 %single, label %alone, label %describe
describe:
  %shares = mul i64 %threads, $CHUNKS_PER_THREAD
  %even = udiv i64 %count, %shares
  %chunk = call i64 @llvm.smax.i64(i64 %even, i64 1)
  %context.at = getelementptr %job, ptr %job, i32 0, i32 2
  %task.at = getelementptr %job, ptr %job, i32 0, i32 3
  %data.at = getelementptr %job, ptr %job, i32 0, i32 4
  %count.at = getelementptr %job, ptr %job, i32 0, i32 5
  %chunk.at = getelementptr %job, ptr %job, i32 0, i32 6
  store i64 0, ptr %job
  store ptr %context, ptr %context.at
  store ptr %task, ptr %task.at
  store ptr %data, ptr %data.at
  store i64 %count, ptr %count.at
  store i64 %chunk, ptr %chunk.at
  %openmp.at = getelementptr %pool, ptr %pool, i32 0, i32 8
  %openmp = load ptr, ptr %openmp.at
  %own = icmp eq ptr %openmp, null
  br i1 %own, label %claim, label %borrow
borrow:
  %ran = call i1 @run_on_openmp(ptr %pool, ptr %openmp, ptr %job, i64 %threads)
  br i1 %ran, label %done, label %claim
claim:
  %busy = getelementptr %pool, ptr %pool, i32 0, i32 5
  %taken = atomicrmw xchg ptr %busy, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %lead, label %alone  ; another caller has the cores
lead:
  %helpers = sub i64 %threads, 1
  call void @start_workers(ptr %pool, i64 %helpers)
  call void @run_on_workers(ptr %pool, ptr %job)
  store atomic i64 0, ptr %busy release, align 8
  ret void
alone:
  call i32 %task(ptr %context, ptr %data, i64 0, i64 %count)
  ret void
done:
  ret void
}

define ptr @terrazzo_allocate(ptr %context, i64 %bytes, ptr %name) #0 {
entry:
  %arena.at = getelementptr %host, ptr %context, i32 0, i32 2
  %size.at = getelementptr %host, ptr %context, i32 0, i32 3
  %used.at = getelementptr %host, ptr %context, i32 0, i32 4
  %extra.at = getelementptr %host, ptr %context, i32 0, i32 5
  %bounded = call i64 @llvm.umin.i64(i64 %bytes, i64 $BEYOND_ANY_MEMORY)  ; so that no sum wraps
  %last = or i64 %bounded, 63
  %rounded = add i64 %last, 1
  %used = load i64, ptr %used.at
  %needed = add i64 %used, %rounded
  store i64 %needed, ptr %used.at
  %size = load i64, ptr %size.at
  %fits = icmp ule i64 %needed, %size
  br i1 %fits, label %bump, label %overflow
bump:
  %arena = load ptr, ptr %arena.at
  %piece = getelementptr i8, ptr %arena, i64 %used
  ret ptr %piece
overflow:
  %with.link = add i64 %rounded, 64
  %block = call ptr @aligned_alloc(i64 64, i64 %with.link)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %refuse, label %link
link:
  %others = load ptr, ptr %extra.at
  store ptr %others, ptr %block
  store ptr %block, ptr %extra.at
  %contents = getelementptr i8, ptr %block, i64 64
  ret ptr %contents
refuse:
  ret ptr null
}

; Grows the arena to what this call needed, up to a limit, so that the next call allocates nothing.
define void @terrazzo_release(ptr %context) #0 {
entry:
  %arena.at = getelementptr %host, ptr %context, i32 0, i32 2
  %size.at = getelementptr %host, ptr %context, i32 0, i32 3
  %used.at = getelementptr %host, ptr %context, i32 0, i32 4
  %extra.at = getelementptr %host, ptr %context, i32 0, i32 5
  br label %next
next:
  %block = load ptr, ptr %extra.at
  %none = icmp eq ptr %block, null
  br i1 %none, label %measure, label %drop
drop:
  %others = load ptr, ptr %block
  store ptr %others, ptr %extra.at
  call void @free(ptr %block)
  br label %next
measure:
  %used = load i64, ptr %used.at
  %size = load i64, ptr %size.at
  store i64 0, ptr %used.at
  %outgrown = icmp ugt i64 %used, %size
  %modest = icmp ule i64 %used, $KEPT_BYTES
  %grows = and i1 %outgrown, %modest
  br i1 %grows, label %grow, label %done
grow:
  %old = load ptr, ptr %arena.at
  call void @free(ptr %old)
  %new = call ptr @aligned_alloc(i64 64, i64 %used)
  %failed = icmp eq ptr %new, null
  %new.size = select i1 %failed, i64 0, i64 %used
  store ptr %new, ptr %arena.at
  store i64 %new.size, ptr %size.at
  br label %done
done:
  ret void
}
