; Reads a POSIX clock. The thread pool and the streams both include this.

declare i32 @clock_gettime(i32, ptr)

define internal i64 @nanoseconds(i32 %clock) #0 {
  %time = alloca {i64, i64}
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %parts = load {i64, i64}, ptr %time
  %seconds = extractvalue {i64, i64} %parts, 0
  %fraction = extractvalue {i64, i64} %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %fraction
  ret i64 %sum
}
