
; Calls kernels one after another. It looks like a kernel itself, whose sizes are this table:
;
;   steps, most buffers of a step, address for a timespec before each step and after the last or 0
;   then for each step: a Step, and for each of its buffers a base and an offset
;
; A base is the position of one of the call's own buffers, -1 for the arena, or -2 for none.

%Step = type {
  ptr,  ; 0 the kernel
  ptr,  ; 1 its sizes
  i64,  ; 2 the offset of its workspace in the arena
  i64,  ; 3 what is added to its status, if it fails
  i64   ; 4 buffers
}

define i32 @tilewright_sequence(ptr %arguments, ptr %table, ptr %arena) nounwind {
entry:
  %header = load { i64, i64, ptr }, ptr %table
  %count = extractvalue { i64, i64, ptr } %header, 0
  %most = extractvalue { i64, i64, ptr } %header, 1
  %clock = extractvalue { i64, i64, ptr } %header, 2
  %buffers = alloca ptr, i64 %most
  %first = getelementptr { i64, i64, ptr }, ptr %table, i64 1
  %is.timed = icmp ne ptr %clock, null
  br label %each
each:
  %n = phi i64 [0, %entry], [%next, %call]
  %row = phi ptr [%first, %entry], [%place, %call]
  br i1 %is.timed, label %time, label %test
time:
  %stamp = getelementptr [2 x i64], ptr %clock, i64 %n
  call i32 @clock_gettime(i32 $CLOCK_MONOTONIC, ptr %stamp)
  br label %test
test:
  %more = icmp ult i64 %n, %count
  br i1 %more, label %prepare, label %done
prepare:
  %step = load %Step, ptr %row
  %places = getelementptr %Step, ptr %row, i64 1
  %wanted = extractvalue %Step %step, 4
  br label %each.buffer
each.buffer:
  %m = phi i64 [0, %prepare], [%m.next, %locate]
  %place = getelementptr [2 x i64], ptr %places, i64 %m
  %more.buffers = icmp ult i64 %m, %wanted
  br i1 %more.buffers, label %locate, label %call
locate:
  %pair = load [2 x i64], ptr %place
  %base = extractvalue [2 x i64] %pair, 0
  %offset = extractvalue [2 x i64] %pair, 1
  %position = call i64 @llvm.smax.i64(i64 %base, i64 0)
  %argument.at = getelementptr ptr, ptr %arguments, i64 %position
  %argument = load ptr, ptr %argument.at
  %is.argument = icmp sge i64 %base, 0
  %is.arena = icmp eq i64 %base, -1
  %in.arena = getelementptr i8, ptr %arena, i64 %offset
  %absolute = inttoptr i64 %offset to ptr
  %own = select i1 %is.arena, ptr %in.arena, ptr %absolute
  %in.argument = getelementptr i8, ptr %argument, i64 %offset
  %address = select i1 %is.argument, ptr %in.argument, ptr %own
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %m
  store ptr %address, ptr %buffer.at
  %m.next = add i64 %m, 1
  br label %each.buffer
call:
  %kernel = extractvalue %Step %step, 0
  %sizes = extractvalue %Step %step, 1
  %workspace.offset = extractvalue %Step %step, 2
  %workspace = getelementptr i8, ptr %arena, i64 %workspace.offset
  %status = call i32 %kernel(ptr %buffers, ptr %sizes, ptr %workspace)
  %next = add i64 %n, 1
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %each, label %fail
fail:
  %mark.wide = extractvalue %Step %step, 3
  %mark = trunc i64 %mark.wide to i32
  %marked = add i32 %status, %mark
  ret i32 %marked
done:
  ret i32 0
}

declare i32 @clock_gettime(i32, ptr)
