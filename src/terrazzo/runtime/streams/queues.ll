; Streams on the CPU: each is a queue of programs, and a thread that runs them in order.
;
; A stream numbers its work from 1, and an event is only a stream and such a ticket. Streams are recycled but
; never freed, and their numbers never go back, so no event or cached block can dangle.
; One lock guards them all. native.py has the types, and fills in the offset of each field.

@terrazzo_lock = global [16 x i64] zeroinitializer, align 64
@terrazzo_streams = global ptr null           ; all that were ever made, the newest first
@terrazzo_template = global ptr null          ; the context that each starts with

define internal void @lock() #0 {
  call i32 @pthread_mutex_lock(ptr @terrazzo_lock)
  ret void
}

define internal void @unlock() #0 {
  call i32 @pthread_mutex_unlock(ptr @terrazzo_lock)
  ret void
}

define internal i64 @submitted(ptr %stream) #0 {
  %at = getelementptr i8, ptr %stream, i64 $stream_submitted
  %ticket = load atomic i64, ptr %at acquire, align 8
  ret i64 %ticket
}

; A null stream has reached everything.
define internal i1 @has_reached(ptr %stream, i64 %ticket) #0 {
entry:
  %none = icmp eq ptr %stream, null
  br i1 %none, label %yes, label %look
yes:
  ret i1 true
look:
  %at = getelementptr i8, ptr %stream, i64 $stream_completed
  %completed = load atomic i64, ptr %at acquire, align 8
  %reached = icmp sge i64 %completed, %ticket
  ret i1 %reached
}

define i32 @terrazzo_has_reached(ptr %stream, i64 %ticket) #0 {
  %reached = call i1 @has_reached(ptr %stream, i64 %ticket)
  %answer = zext i1 %reached to i32
  ret i32 %answer
}

; Gives up after a short while, so that Python can look for Ctrl-C. Says whether the ticket was reached.
define i32 @terrazzo_wait_briefly(ptr %stream, i64 %ticket) #0 {
entry:
  %deadline = alloca {i64, i64}
  br label %spin
spin:
  %spins = phi i64 [0, %entry], [%spun, %pause]
  %early = call i1 @has_reached(ptr %stream, i64 %ticket)
  br i1 %early, label %done, label %pause
pause:
  $SPIN_HINT
  %spun = add i64 %spins, 1
  %patient = icmp ult i64 %spun, $SPINS
  br i1 %patient, label %spin, label %tired
tired:
  %now = call i64 @nanoseconds(i32 $CLOCK_REALTIME)
  %then = add i64 %now, $BRIEFLY
  %seconds = udiv i64 %then, 1000000000
  %fraction = urem i64 %then, 1000000000
  %fraction.at = getelementptr i64, ptr %deadline, i64 1
  store i64 %seconds, ptr %deadline
  store i64 %fraction, ptr %fraction.at
  call void @lock()
  %late = call i1 @has_reached(ptr %stream, i64 %ticket)
  br i1 %late, label %woken, label %sleep
sleep:
  %awaited.at = getelementptr i8, ptr %stream, i64 $stream_awaited
  %progress = getelementptr i8, ptr %stream, i64 $stream_progress
  atomicrmw min ptr %awaited.at, i64 %ticket monotonic
  call i32 @pthread_cond_timedwait(ptr %progress, ptr @terrazzo_lock, ptr %deadline)
  br label %woken
woken:
  call void @unlock()
  br label %done
done:
  %answer = call i32 @terrazzo_has_reached(ptr %stream, i64 %ticket)
  ret i32 %answer
}

define internal void @wait(ptr %stream, i64 %ticket) #0 {
entry:
  br label %again
again:
  %answer = call i32 @terrazzo_wait_briefly(ptr %stream, i64 %ticket)
  %reached = icmp ne i32 %answer, 0
  br i1 %reached, label %done, label %again
done:
  ret void
}

; Failures. A stream keeps its own in order, until they are taken.

%failure = type {i64, i32, [$MESSAGE_BYTES x i8]}  ; ticket, status, message

; Takes the first failure up to the ticket, and gives its status, or 0.
define i32 @terrazzo_take_error(ptr %stream, i64 %ticket, ptr %message) #0 {
entry:
  %count.at = getelementptr i8, ptr %stream, i64 $stream_failure_count
  %first = getelementptr i8, ptr %stream, i64 $stream_failures
  call void @lock()
  %count = load i64, ptr %count.at
  %its.ticket = load i64, ptr %first
  %some = icmp ne i64 %count, 0
  %before = icmp sle i64 %its.ticket, %ticket
  %failed = and i1 %some, %before
  br i1 %failed, label %take, label %done
take:
  %status.at = getelementptr %failure, ptr %first, i64 0, i32 1
  %text = getelementptr %failure, ptr %first, i64 0, i32 2
  %second = getelementptr %failure, ptr %first, i64 1
  %status = load i32, ptr %status.at
  %left = sub i64 %count, 1
  %bytes = mul i64 %left, $FAILURE_BYTES
  call ptr @memmove(ptr %message, ptr %text, i64 $MESSAGE_BYTES)
  call ptr @memmove(ptr %first, ptr %second, i64 %bytes)
  store i64 %left, ptr %count.at
  br label %done
done:
  %result = phi i32 [0, %entry], [%status, %take]
  call void @unlock()
  ret i32 %result
}

; Gives the first, and drops the others.
define i32 @terrazzo_stream_take_error(ptr %stream, ptr %message) #0 {
entry:
  %ignored = alloca [$MESSAGE_BYTES x i8]
  %ticket = call i64 @submitted(ptr %stream)
  %status = call i32 @terrazzo_take_error(ptr %stream, i64 %ticket, ptr %message)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %done, label %drop
drop:
  %other = call i32 @terrazzo_take_error(ptr %stream, i64 %ticket, ptr %ignored)
  %more = icmp ne i32 %other, 0
  br i1 %more, label %drop, label %done
done:
  ret i32 %status
}

; A program that holds up the stream that runs it. Its slots are another stream and a ticket.
define i32 @terrazzo_await(ptr %stream, ptr %slots) #0 {
  %event = load {ptr, i64}, ptr %slots
  %other = extractvalue {ptr, i64} %event, 0
  %ticket = extractvalue {ptr, i64} %event, 1
  call void @wait(ptr %other, i64 %ticket)
  ret i32 0
}

; Counts the work at the head of the queue as done. Under the lock.
; When the list of failures is full, the newest takes the last place.
define internal void @complete(ptr %stream, i32 %status) #0 {
entry:
  %completed.at = getelementptr i8, ptr %stream, i64 $stream_completed
  %awaited.at = getelementptr i8, ptr %stream, i64 $stream_awaited
  %completed = load i64, ptr %completed.at
  %ticket = add i64 %completed, 1
  %fails = icmp ne i32 %status, 0
  br i1 %fails, label %keep, label %count
keep:
  %kept.at = getelementptr i8, ptr %stream, i64 $stream_failure_count
  %failures = getelementptr i8, ptr %stream, i64 $stream_failures
  %text = getelementptr i8, ptr %stream, i64 $context_message
  %kept = load i64, ptr %kept.at
  %one.more = add i64 %kept, 1
  %now.kept = call i64 @llvm.umin.i64(i64 %one.more, i64 $MOST_FAILURES)
  %place = sub i64 %now.kept, 1
  %failure = getelementptr %failure, ptr %failures, i64 %place
  %status.at = getelementptr %failure, ptr %failure, i64 0, i32 1
  %message = getelementptr %failure, ptr %failure, i64 0, i32 2
  store i64 %ticket, ptr %failure
  store i32 %status, ptr %status.at
  call ptr @memmove(ptr %message, ptr %text, i64 $MESSAGE_BYTES)
  store i64 %now.kept, ptr %kept.at
  br label %count
count:
  store atomic i64 %ticket, ptr %completed.at release, align 8
  %awaited = load i64, ptr %awaited.at
  %due = icmp sge i64 %ticket, %awaited
  br i1 %due, label %wake, label %done
wake:
  %progress = getelementptr i8, ptr %stream, i64 $stream_progress
  store i64 $NEVER, ptr %awaited.at
  call i32 @pthread_cond_broadcast(ptr %progress)
  br label %done
done:
  ret void
}

; A stream's thread. A node is the next node, a program, and its slots. A stream starts with its context.
define internal ptr @serve(ptr %stream) #0 {
entry:
  %head.at = getelementptr i8, ptr %stream, i64 $stream_head
  %in.use.at = getelementptr i8, ptr %stream, i64 $stream_in_use
  %arrival = getelementptr i8, ptr %stream, i64 $stream_arrival
  br label %spin
spin:
  %spins = phi i64 [0, %entry], [%spun, %pause], [0, %run]
  %seen = load atomic ptr, ptr %head.at monotonic, align 8
  %empty = icmp eq ptr %seen, null
  %patient = icmp ult i64 %spins, $SPINS
  %waits = and i1 %empty, %patient
  br i1 %waits, label %pause, label %enter
pause:
  $SPIN_HINT
  %spun = add i64 %spins, 1
  br label %spin
enter:
  call void @lock()
  br label %look
look:
  %node = load ptr, ptr %head.at
  %none = icmp eq ptr %node, null
  br i1 %none, label %idle, label %run
idle:
  %in.use = load i64, ptr %in.use.at
  %destroyed = icmp eq i64 %in.use, 0
  br i1 %destroyed, label %end, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %arrival, ptr @terrazzo_lock)
  br label %look
run:
  %next = load ptr, ptr %node
  store atomic ptr %next, ptr %head.at monotonic, align 8
  call void @unlock()
  %program.at = getelementptr ptr, ptr %node, i64 1
  %slots = getelementptr ptr, ptr %node, i64 2
  %program = load ptr, ptr %program.at
  %status = call i32 @terrazzo_run(ptr %stream, ptr %program, ptr %slots)
  call void @free(ptr %node)
  call void @lock()
  call void @complete(ptr %stream, i32 %status)
  call void @unlock()
  br label %spin
end:
  %thread.at = getelementptr i8, ptr %stream, i64 $stream_thread
  %arena.at = getelementptr i8, ptr %stream, i64 $context_arena
  %arena = load ptr, ptr %arena.at
  call void @free(ptr %arena)
  store {ptr, i64} zeroinitializer, ptr %arena.at
  store i64 0, ptr %thread.at
  call void @unlock()
  ret ptr null
}

; Holds back a producer that is far ahead, unless it is the stream's own thread.
define internal void @make_room(ptr %stream) #0 {
entry:
  %submitted = call i64 @submitted(ptr %stream)
  %oldest = sub i64 %submitted, $MOST_QUEUED
  %roomy = call i1 @has_reached(ptr %stream, i64 %oldest)
  br i1 %roomy, label %done, label %full
full:
  %thread.at = getelementptr i8, ptr %stream, i64 $stream_thread
  %thread = load atomic i64, ptr %thread.at monotonic, align 8
  %self = call i64 @pthread_self()
  %own = icmp eq i64 %thread, %self
  br i1 %own, label %done, label %hold
hold:
  %ticket = add i64 %oldest, 64
  call void @wait(ptr %stream, i64 %ticket)
  br label %done
done:
  ret void
}

define i32 @terrazzo_launch(ptr %stream, ptr %program, ptr %slots, i64 %bytes) #0 {
  call void @make_room(ptr %stream)
  %refusal = call i32 @terrazzo_enqueue(ptr %stream, ptr %program, ptr %slots, i64 %bytes)
  ret i32 %refusal
}

; Never waits, so its caller may hold a lock that the stream's work needs.
; The thread starts with the first work, so a stream also works in a forked child.
define i32 @terrazzo_enqueue(ptr %stream, ptr %program, ptr %slots, i64 %bytes) #0 {
entry:
  %size = add i64 %bytes, 24  ; a trace reads the first slot, even if there is none
  %node = call ptr @calloc(i64 1, i64 %size)
  %no.memory = icmp eq ptr %node, null
  br i1 %no.memory, label %refuse, label %fill
fill:
  %program.at = getelementptr ptr, ptr %node, i64 1
  %copy = getelementptr ptr, ptr %node, i64 2
  store ptr %program, ptr %program.at
  call ptr @memmove(ptr %copy, ptr %slots, i64 %bytes)
  call void @lock()
  %thread.at = getelementptr i8, ptr %stream, i64 $stream_thread
  %thread = load i64, ptr %thread.at
  %unserved = icmp eq i64 %thread, 0
  br i1 %unserved, label %start, label %append
start:
  %error = call i32 @pthread_create(ptr %thread.at, ptr null, ptr @serve, ptr %stream)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %detach, label %no.thread
detach:
  %new = load i64, ptr %thread.at
  call i32 @pthread_detach(i64 %new)
  br label %append
append:
  %head.at = getelementptr i8, ptr %stream, i64 $stream_head
  %tail.at = getelementptr i8, ptr %stream, i64 $stream_tail
  %submitted.at = getelementptr i8, ptr %stream, i64 $stream_submitted
  %arrival = getelementptr i8, ptr %stream, i64 $stream_arrival
  %head = load ptr, ptr %head.at
  %tail = load ptr, ptr %tail.at
  %empty = icmp eq ptr %head, null
  %link = select i1 %empty, ptr %head.at, ptr %tail
  store atomic ptr %node, ptr %link monotonic, align 8
  store ptr %node, ptr %tail.at
  atomicrmw add ptr %submitted.at, i64 1 release
  call void @unlock()
  call i32 @pthread_cond_signal(ptr %arrival)
  ret i32 0
no.thread:
  store i64 0, ptr %thread.at
  call void @unlock()
  call void @free(ptr %node)
  br label %refuse
refuse:
  ret i32 -1
}

define void @terrazzo_init_conditions(ptr %stream) #0 {
  %arrival = getelementptr i8, ptr %stream, i64 $stream_arrival
  %progress = getelementptr i8, ptr %stream, i64 $stream_progress
  call i32 @pthread_cond_init(ptr %arrival, ptr null)
  call i32 @pthread_cond_init(ptr %progress, ptr null)
  ret void
}

define void @terrazzo_init_lock() #0 {
  call i32 @pthread_mutex_init(ptr @terrazzo_lock, ptr null)
  ret void
}

define ptr @terrazzo_stream_create() #0 {
entry:
  call void @lock()
  %newest = load ptr, ptr @terrazzo_streams
  br label %next
next:
  %old = phi ptr [%newest, %entry], [%older, %look]
  %ended = icmp eq ptr %old, null
  br i1 %ended, label %make, label %look
look:
  %used.at = getelementptr i8, ptr %old, i64 $stream_in_use
  %older.at = getelementptr i8, ptr %old, i64 $stream_older
  %used = load i64, ptr %used.at
  %older = load ptr, ptr %older.at
  %spare = icmp eq i64 %used, 0
  br i1 %spare, label %take, label %next
make:
  %new = call ptr @calloc(i64 1, i64 $STREAM_BYTES)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %done, label %link
link:
  %template = load ptr, ptr @terrazzo_template
  call ptr @memmove(ptr %new, ptr %template, i64 $CONTEXT_BYTES)
  call void @terrazzo_init_conditions(ptr %new)
  %link.at = getelementptr i8, ptr %new, i64 $stream_older
  store ptr %newest, ptr %link.at
  store atomic ptr %new, ptr @terrazzo_streams release, align 8
  br label %take
take:
  %stream = phi ptr [%old, %look], [%new, %link]
  %in.use.at = getelementptr i8, ptr %stream, i64 $stream_in_use
  store i64 1, ptr %in.use.at
  br label %done
done:
  %result = phi ptr [null, %make], [%stream, %take]
  call void @unlock()
  ret ptr %result
}

define void @terrazzo_stream_synchronize(ptr %stream) #0 {
  %ticket = call i64 @submitted(ptr %stream)
  call void @wait(ptr %stream, i64 %ticket)
  ret void
}

define i32 @terrazzo_stream_query(ptr %stream) #0 {
  %ticket = call i64 @submitted(ptr %stream)
  %answer = call i32 @terrazzo_has_reached(ptr %stream, i64 %ticket)
  ret i32 %answer
}

define void @terrazzo_stream_destroy(ptr %stream) #0 {
  %in.use.at = getelementptr i8, ptr %stream, i64 $stream_in_use
  %failures.at = getelementptr i8, ptr %stream, i64 $stream_failure_count
  %arrival = getelementptr i8, ptr %stream, i64 $stream_arrival
  call void @terrazzo_stream_synchronize(ptr %stream)
  call void @lock()
  store i64 0, ptr %failures.at
  store i64 0, ptr %in.use.at
  call void @unlock()
  call i32 @pthread_cond_signal(ptr %arrival)
  ret void
}

define void @terrazzo_synchronize_all() #0 {
entry:
  %newest = load atomic ptr, ptr @terrazzo_streams acquire, align 8
  br label %next
next:
  %stream = phi ptr [%newest, %entry], [%older, %wait]
  %ended = icmp eq ptr %stream, null
  br i1 %ended, label %done, label %wait
wait:
  call void @terrazzo_stream_synchronize(ptr %stream)
  %older.at = getelementptr i8, ptr %stream, i64 $stream_older
  %older = load ptr, ptr %older.at
  br label %next
done:
  ret void
}

define ptr @terrazzo_event_create() #0 {
  %event = call ptr @calloc(i64 2, i64 8)
  ret ptr %event
}

define void @terrazzo_event_destroy(ptr %event) #0 {
  call void @free(ptr %event)
  ret void
}

define void @terrazzo_event_record(ptr %event, ptr %stream) #0 {
  %ticket.at = getelementptr i64, ptr %event, i64 1
  call void @lock()
  %ticket = call i64 @submitted(ptr %stream)
  store ptr %stream, ptr %event
  store i64 %ticket, ptr %ticket.at
  call void @unlock()
  ret void
}

define internal {ptr, i64} @read_event(ptr %event) #0 {
  call void @lock()
  %value = load {ptr, i64}, ptr %event
  call void @unlock()
  ret {ptr, i64} %value
}

define i32 @terrazzo_event_query(ptr %event) #0 {
  %value = call {ptr, i64} @read_event(ptr %event)
  %stream = extractvalue {ptr, i64} %value, 0
  %ticket = extractvalue {ptr, i64} %value, 1
  %answer = call i32 @terrazzo_has_reached(ptr %stream, i64 %ticket)
  ret i32 %answer
}

define void @terrazzo_event_synchronize(ptr %event) #0 {
  %value = call {ptr, i64} @read_event(ptr %event)
  %stream = extractvalue {ptr, i64} %value, 0
  %ticket = extractvalue {ptr, i64} %value, 1
  call void @wait(ptr %stream, i64 %ticket)
  ret void
}

; Queues nothing if the ticket has been reached.
define i32 @terrazzo_wait_for_ticket(ptr %stream, ptr %other, i64 %ticket) #0 {
entry:
  %slots = alloca {ptr, i64}
  %reached = call i1 @has_reached(ptr %other, i64 %ticket)
  %same = icmp eq ptr %other, %stream
  %needless = or i1 %reached, %same
  br i1 %needless, label %done, label %queue
queue:
  %ticket.at = getelementptr i64, ptr %slots, i64 1
  store ptr %other, ptr %slots
  store i64 %ticket, ptr %ticket.at
  %refusal = call i32 @terrazzo_enqueue(ptr %stream, ptr @terrazzo_await, ptr %slots, i64 16)
  ret i32 %refusal
done:
  ret i32 0
}

define i32 @terrazzo_stream_wait_event(ptr %stream, ptr %event) #0 {
  %value = call {ptr, i64} @read_event(ptr %event)
  %other = extractvalue {ptr, i64} %value, 0
  %ticket = extractvalue {ptr, i64} %value, 1
  %refusal = call i32 @terrazzo_wait_for_ticket(ptr %stream, ptr %other, i64 %ticket)
  ret i32 %refusal
}

define i32 @terrazzo_stream_wait_stream(ptr %stream, ptr %other) #0 {
  %ticket = call i64 @submitted(ptr %other)
  %refusal = call i32 @terrazzo_wait_for_ticket(ptr %stream, ptr %other, i64 %ticket)
  ret i32 %refusal
}
