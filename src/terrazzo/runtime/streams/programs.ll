; Whatever a stream or a graph runs has a program's signature. These are the ones that are not compiled from
; Python: copies, fills, callbacks, and the steps of a graph.

@terrazzo_trace = global ptr null  ; spans, while a profile is being taken
@terrazzo_traced = global i64 0    ; how many, counting those that did not fit

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i64 @pthread_self()
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_timedwait(ptr, ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare ptr @calloc(i64, i64)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @memmove(ptr, ptr, i64)

; Every program is run through this. A span is its context, thread, program, first slot, start and end.
define i32 @terrazzo_run(ptr %context, ptr %program, ptr %slots) #0 {
entry:
  %trace = load atomic ptr, ptr @terrazzo_trace monotonic, align 8
  %untraced = icmp eq ptr %trace, null
  br i1 %untraced, label %plain, label %timed
plain:
  %result = call i32 %program(ptr %context, ptr %slots)
  ret i32 %result
timed:
  %start = call i64 @nanoseconds(i32 $CLOCK_MONOTONIC)
  %status = call i32 %program(ptr %context, ptr %slots)
  %end = call i64 @nanoseconds(i32 $CLOCK_MONOTONIC)
  %number = atomicrmw add ptr @terrazzo_traced, i64 1 monotonic
  %fits = icmp ult i64 %number, $MOST_SPANS
  br i1 %fits, label %note, label %done
note:
  %thread = call i64 @pthread_self()
  %first = load i64, ptr %slots, align 1
  %span.0 = insertvalue {ptr, i64, ptr, i64, i64, i64} poison, ptr %context, 0
  %span.1 = insertvalue {ptr, i64, ptr, i64, i64, i64} %span.0, i64 %thread, 1
  %span.2 = insertvalue {ptr, i64, ptr, i64, i64, i64} %span.1, ptr %program, 2
  %span.3 = insertvalue {ptr, i64, ptr, i64, i64, i64} %span.2, i64 %first, 3
  %span.4 = insertvalue {ptr, i64, ptr, i64, i64, i64} %span.3, i64 %start, 4
  %span = insertvalue {ptr, i64, ptr, i64, i64, i64} %span.4, i64 %end, 5
  %span.at = getelementptr {ptr, i64, ptr, i64, i64, i64}, ptr %trace, i64 %number
  store {ptr, i64, ptr, i64, i64, i64} %span, ptr %span.at
  br label %done
done:
  ret i32 %status
}

; An axis is its size, and its strides in bytes in the destination and in the source.
define internal void @copy_axes(ptr %to, ptr %from, i64 %run, i64 %count, ptr %axes) #0 {
entry:
  %innermost = icmp eq i64 %count, 0
  br i1 %innermost, label %move, label %read
move:
  call ptr @memmove(ptr %to, ptr %from, i64 %run)
  ret void
read:
  %axis = load [3 x i64], ptr %axes
  %size = extractvalue [3 x i64] %axis, 0
  %to.stride = extractvalue [3 x i64] %axis, 1
  %from.stride = extractvalue [3 x i64] %axis, 2
  %inner = getelementptr [3 x i64], ptr %axes, i64 1
  %fewer = sub i64 %count, 1
  br label %next
next:
  %index = phi i64 [0, %read], [%following, %next]
  %to.here = phi ptr [%to, %read], [%to.next, %next]
  %from.here = phi ptr [%from, %read], [%from.next, %next]
  call void @copy_axes(ptr %to.here, ptr %from.here, i64 %run, i64 %fewer, ptr %inner)
  %to.next = getelementptr i8, ptr %to.here, i64 %to.stride
  %from.next = getelementptr i8, ptr %from.here, i64 %from.stride
  %following = add i64 %index, 1
  %more = icmp slt i64 %following, %size
  br i1 %more, label %next, label %done
done:
  ret void
}

; All the bytes, the destination, the source, the bytes of a contiguous run, and the number of axes that follow.
%copy = type {i64, ptr, ptr, i64, i64}

define i32 @terrazzo_copy_program(ptr %context, ptr %slots) #0 {
  %copy = load %copy, ptr %slots
  %to = extractvalue %copy %copy, 1
  %from = extractvalue %copy %copy, 2
  %run = extractvalue %copy %copy, 3
  %count = extractvalue %copy %copy, 4
  %axes = getelementptr %copy, ptr %slots, i64 1
  call void @copy_axes(ptr %to, ptr %from, i64 %run, i64 %count, ptr %axes)
  ret i32 0
}

; The same, as a GPU's driver calls it.
define void @terrazzo_copy_callback(ptr %slots) #0 {
  call i32 @terrazzo_copy_program(ptr null, ptr %slots)
  ret void
}

define i32 @terrazzo_copy(ptr %stream, ptr %to, ptr %from, i64 %bytes) #0 {
  %slots = alloca %copy
  %copy.0 = insertvalue %copy zeroinitializer, i64 %bytes, 0
  %copy.1 = insertvalue %copy %copy.0, ptr %to, 1
  %copy.2 = insertvalue %copy %copy.1, ptr %from, 2
  %copy = insertvalue %copy %copy.2, i64 %bytes, 3
  store %copy %copy, ptr %slots
  %refusal = call i32 @terrazzo_launch(ptr %stream, ptr @terrazzo_copy_program, ptr %slots, i64 40)
  ret i32 %refusal
}

%fill = type {i64, ptr, i32}  ; the bytes, the destination, and the pattern

define i32 @terrazzo_fill_program(ptr %context, ptr %slots) #0 {
entry:
  %fill = load %fill, ptr %slots
  %bytes = extractvalue %fill %fill, 0
  %to = extractvalue %fill %fill, 1
  %pattern = extractvalue %fill %fill, 2
  %words = lshr i64 %bytes, 2
  br label %next
next:
  %index = phi i64 [0, %entry], [%following, %put]
  %word = getelementptr i32, ptr %to, i64 %index
  %more = icmp ult i64 %index, %words
  br i1 %more, label %put, label %tail
put:
  store i32 %pattern, ptr %word, align 1
  %following = add i64 %index, 1
  br label %next
tail:
  %left = and i64 %bytes, 3
  %pattern.at = getelementptr %fill, ptr %slots, i32 0, i32 2
  call ptr @memmove(ptr %word, ptr %pattern.at, i64 %left)
  ret i32 0
}

define i32 @terrazzo_fill(ptr %stream, ptr %to, i32 %pattern, i64 %bytes) #0 {
  %slots = alloca %fill
  %fill.0 = insertvalue %fill zeroinitializer, i64 %bytes, 0
  %fill.1 = insertvalue %fill %fill.0, ptr %to, 1
  %fill = insertvalue %fill %fill.1, i32 %pattern, 2
  store %fill %fill, ptr %slots
  %refusal = call i32 @terrazzo_launch(ptr %stream, ptr @terrazzo_fill_program, ptr %slots, i64 24)
  ret i32 %refusal
}

define i32 @terrazzo_callback_program(ptr %context, ptr %slots) #0 {
  %pair = load {ptr, ptr}, ptr %slots
  %function = extractvalue {ptr, ptr} %pair, 0
  %data = extractvalue {ptr, ptr} %pair, 1
  call void %function(ptr %data)
  ret i32 0
}

define i32 @terrazzo_callback(ptr %stream, ptr %function, ptr %data) #0 {
  %slots = alloca {ptr, ptr}
  %data.at = getelementptr ptr, ptr %slots, i64 1
  store ptr %function, ptr %slots
  store ptr %data, ptr %data.at
  %refusal = call i32 @terrazzo_launch(ptr %stream, ptr @terrazzo_callback_program, ptr %slots, i64 16)
  ret i32 %refusal
}

; A graph: its steps, each a program and its slots, and the streams that those steps queue work on.
; The steps stop at the first failure. The streams are waited for either way.
%graph = type {i64, ptr, i64, ptr}

define i32 @terrazzo_graph_program(ptr %context, ptr %slots) #0 {
entry:
  %ignored = alloca [$MESSAGE_BYTES x i8]
  %message = getelementptr i8, ptr %context, i64 $context_message
  %graph = load %graph, ptr %slots
  %step.count = extractvalue %graph %graph, 0
  %steps = extractvalue %graph %graph, 1
  %stream.count = extractvalue %graph %graph, 2
  %streams = extractvalue %graph %graph, 3
  br label %next.step
next.step:
  %number = phi i64 [0, %entry], [%following, %run]
  %status = phi i32 [0, %entry], [%result, %run]
  %left = icmp ult i64 %number, %step.count
  %fine = icmp eq i32 %status, 0
  %go = and i1 %left, %fine
  br i1 %go, label %run, label %next.stream
run:
  %step.at = getelementptr {ptr, ptr}, ptr %steps, i64 %number
  %step = load {ptr, ptr}, ptr %step.at
  %program = extractvalue {ptr, ptr} %step, 0
  %arguments = extractvalue {ptr, ptr} %step, 1
  %result = call i32 @terrazzo_run(ptr %context, ptr %program, ptr %arguments)
  %following = add i64 %number, 1
  br label %next.step
next.stream:
  %index = phi i64 [0, %next.step], [%later, %join]
  %first = phi i32 [%status, %next.step], [%kept, %join]
  %more = icmp ult i64 %index, %stream.count
  br i1 %more, label %join, label %done
join:
  %stream.at = getelementptr ptr, ptr %streams, i64 %index
  %stream = load ptr, ptr %stream.at
  call void @terrazzo_stream_synchronize(ptr %stream)
  %clean = icmp eq i32 %first, 0
  %text = select i1 %clean, ptr %message, ptr %ignored
  %theirs = call i32 @terrazzo_stream_take_error(ptr %stream, ptr %text)
  %kept = select i1 %clean, i32 %theirs, i32 %first
  %later = add i64 %index, 1
  br label %next.stream
done:
  ret i32 %first
}

define internal i32 @status_of(i32 %refusal) #0 {
  %fine = icmp eq i32 %refusal, 0
  %status = select i1 %fine, i32 0, i32 $NOT_QUEUED
  ret i32 %status
}

; A stream, then the slots of a graph to run on it.
define i32 @terrazzo_branch_program(ptr %context, ptr %slots) #0 {
  %stream = load ptr, ptr %slots
  %graph = getelementptr ptr, ptr %slots, i64 1
  %refusal = call i32 @terrazzo_launch(ptr %stream, ptr @terrazzo_graph_program, ptr %graph, i64 32)
  %status = call i32 @status_of(i32 %refusal)
  ret i32 %status
}

; A stream and an event.
define i32 @terrazzo_record_program(ptr %context, ptr %slots) #0 {
  %pair = load {ptr, ptr}, ptr %slots
  %stream = extractvalue {ptr, ptr} %pair, 0
  %event = extractvalue {ptr, ptr} %pair, 1
  call void @terrazzo_event_record(ptr %event, ptr %stream)
  ret i32 0
}

; A stream, or null for the thread that runs the graph, and an event.
define i32 @terrazzo_wait_program(ptr %context, ptr %slots) #0 {
entry:
  %pair = load {ptr, ptr}, ptr %slots
  %stream = extractvalue {ptr, ptr} %pair, 0
  %event = extractvalue {ptr, ptr} %pair, 1
  %here = icmp eq ptr %stream, null
  br i1 %here, label %block, label %queue
block:
  call void @terrazzo_event_synchronize(ptr %event)
  ret i32 0
queue:
  %refusal = call i32 @terrazzo_stream_wait_event(ptr %stream, ptr %event)
  %status = call i32 @status_of(i32 %refusal)
  ret i32 %status
}
