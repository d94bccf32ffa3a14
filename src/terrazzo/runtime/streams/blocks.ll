; A caching allocator in stream order. A freed block remembers the stream's ticket: that stream may have it
; again at once, and others when the ticket is reached. Blocks are never split or merged.

%block = type {ptr, ptr, i64, i64, i64}  ; the next in its bin, stream, ticket, size, bin; 64 bytes before the memory

@terrazzo_bins = global [$BINS x ptr] zeroinitializer
@terrazzo_bytes_in_use = global i64 0
@terrazzo_bytes_cached = global i64 0

; Takes from a bin the first block that the stream may use, or gives null. Under the lock.
define internal ptr @take_block(i64 %bin, ptr %stream) #0 {
entry:
  %first.at = getelementptr ptr, ptr @terrazzo_bins, i64 %bin
  br label %next
next:
  %link = phi ptr [%first.at, %entry], [%block, %look]
  %block = load ptr, ptr %link
  %ended = icmp eq ptr %block, null
  br i1 %ended, label %done, label %look
look:
  %header = load %block, ptr %block
  %owner = extractvalue %block %header, 1
  %ticket = extractvalue %block %header, 2
  %same = icmp eq ptr %owner, %stream
  %idle = call i1 @has_reached(ptr %owner, i64 %ticket)
  %usable = or i1 %same, %idle
  br i1 %usable, label %unlink, label %next
unlink:
  %following = extractvalue %block %header, 0
  %size = extractvalue %block %header, 3
  store ptr %following, ptr %link
  atomicrmw sub ptr @terrazzo_bytes_cached, i64 %size monotonic
  br label %done
done:
  ret ptr %block
}

; Hands idle blocks back to the system, the largest first, until at most this many bytes are cached.
define void @terrazzo_trim(i64 %kept) #0 {
entry:
  br label %next
next:
  %bins = phi i64 [$BINS, %entry], [%remaining, %take]
  %cached = load atomic i64, ptr @terrazzo_bytes_cached monotonic, align 8
  %excess = icmp sgt i64 %cached, %kept
  %some = icmp sgt i64 %bins, 0
  %go = and i1 %excess, %some
  br i1 %go, label %take, label %done
take:
  %bin = sub i64 %bins, 1
  call void @lock()
  %block = call ptr @take_block(i64 %bin, ptr null)
  call void @unlock()
  call void @free(ptr %block)
  %emptied = icmp eq ptr %block, null
  %remaining = select i1 %emptied, i64 %bin, i64 %bins
  br label %next
done:
  ret void
}

; Sizes are rounded up to three significant bits, so there are four bins for each power of two.
define ptr @terrazzo_allocate(ptr %stream, i64 %bytes) #0 {
entry:
  %absurd = icmp ugt i64 %bytes, $BEYOND_ANY_MEMORY
  br i1 %absurd, label %refuse, label %search
search:
  %least = call i64 @llvm.umax.i64(i64 %bytes, i64 512)
  %last = sub i64 %least, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 true)
  %shift = sub i64 61, %zeros
  %top = lshr i64 %last, %shift
  %steps = add i64 %top, 1
  %size = shl i64 %steps, %shift
  %octave = shl i64 %shift, 2
  %bin = add i64 %octave, %top
  call void @lock()
  %cached = call ptr @take_block(i64 %bin, ptr %stream)
  call void @unlock()
  %missed = icmp eq ptr %cached, null
  br i1 %missed, label %ask, label %give
ask:
  call void @terrazzo_trim(i64 $KEPT_BYTES)
  %with.header = add i64 %size, 64
  %new = call ptr @aligned_alloc(i64 64, i64 %with.header)
  %short = icmp eq ptr %new, null
  br i1 %short, label %insist, label %give
insist:
  call void @terrazzo_trim(i64 0)
  %retried = call ptr @aligned_alloc(i64 64, i64 %with.header)
  %failed = icmp eq ptr %retried, null
  br i1 %failed, label %refuse, label %give
give:
  %block = phi ptr [%cached, %search], [%new, %ask], [%retried, %insist]
  %sized = insertvalue %block zeroinitializer, i64 %size, 3
  %header = insertvalue %block %sized, i64 %bin, 4
  store %block %header, ptr %block
  atomicrmw add ptr @terrazzo_bytes_in_use, i64 %size monotonic
  %memory = getelementptr i8, ptr %block, i64 64
  ret ptr %memory
refuse:
  ret ptr null
}

define void @terrazzo_free(ptr %stream, ptr %memory) #0 {
entry:
  %nothing = icmp eq ptr %memory, null
  br i1 %nothing, label %done, label %look
look:
  %block = getelementptr i8, ptr %memory, i64 -64
  %idle = icmp eq ptr %stream, null
  br i1 %idle, label %keep, label %date
date:
  %submitted = call i64 @submitted(ptr %stream)
  br label %keep
keep:
  %ticket = phi i64 [0, %look], [%submitted, %date]
  %old = load %block, ptr %block
  %size = extractvalue %block %old, 3
  %bin = extractvalue %block %old, 4
  %first.at = getelementptr ptr, ptr @terrazzo_bins, i64 %bin
  call void @lock()
  %first = load ptr, ptr %first.at
  %linked = insertvalue %block %old, ptr %first, 0
  %owned = insertvalue %block %linked, ptr %stream, 1
  %header = insertvalue %block %owned, i64 %ticket, 2
  store %block %header, ptr %block
  store ptr %block, ptr %first.at
  atomicrmw add ptr @terrazzo_bytes_cached, i64 %size monotonic
  atomicrmw sub ptr @terrazzo_bytes_in_use, i64 %size monotonic
  call void @unlock()
  br label %done
done:
  ret void
}

define void @terrazzo_memory_usage(ptr %in.use.at, ptr %cached.at) #0 {
  %in.use = load atomic i64, ptr @terrazzo_bytes_in_use monotonic, align 8
  %cached = load atomic i64, ptr @terrazzo_bytes_cached monotonic, align 8
  store i64 %in.use, ptr %in.use.at
  store i64 %cached, ptr %cached.at
  ret void
}
