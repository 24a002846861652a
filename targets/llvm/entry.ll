; The way from Python into a kernel: a METH_FASTCALL function that checks NumPy arrays in place.
; Its `self` is a bytes object that holds a Plan and then its Arguments; runtime.py packs it.
; A dollar sign marks a number that depends on the operating system, which host.py supplies.

%Plan = type {
  ptr,  ; 0 the kernel
  i64,  ; 1 bytes of workspace
  i64,  ; 2 arguments
  i64,  ; 3 other buffers
  ptr,  ; 4 their addresses
  ptr,  ; 5 the sizes
  ptr,  ; 6 numpy.ndarray
  i64   ; 7 bytes in an object's header
}
%Argument = type {
  ptr,  ; 0 the dtype object
  i64,  ; 1 flags that must be set
  i64,  ; 2 rank
  ptr,  ; 3 its shape, and then its strides unless it is contiguous
  i64,  ; 4 how many numbers those are
  i64,  ; 5 where its memory starts, in bytes from its first element
  i64,  ; 6 where its memory ends
  i64,  ; 7 whether it is an output
  i64   ; 8 the argument whose memory it is: itself, or the output that overwrites it
}
; An argument's start and end, whether it is an output, and the argument whose memory it is.
%Memory = type { ptr, ptr, i64, i64 }
; PyArrayObject after its header: data, rank, shape, strides, base, dtype, flags. NumPy's accessors
; are inline functions, so every compiled extension fixes this layout.
%Array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }

; The last workspace to be released, kept for the next call. Its first word is its capacity, and its
; second how many calls in a row have had use for less than a quarter of it.
@spare = internal global ptr null

; Gives the kernel's result; or -1 if the arrays are not exactly as planned, or -2 without memory.
define ptr @tilewright_call(ptr %self, ptr %objects, i64 %given) nounwind {
entry:
  %plan = call ptr @PyBytes_AsString(ptr %self)
  %p = load %Plan, ptr %plan
  %arguments = getelementptr %Plan, ptr %plan, i64 1
  %count = extractvalue %Plan %p, 2
  %others = extractvalue %Plan %p, 3
  %total = add i64 %count, %others
  %buffers = alloca ptr, i64 %total
  %complete = icmp eq i64 %given, %count
  br i1 %complete, label %each, label %refuse
each:
  %n = phi i64 [0, %entry], [%next, %accept]
  %more = icmp ult i64 %n, %count
  br i1 %more, label %inspect, label %ready
inspect:
  %object.at = getelementptr ptr, ptr %objects, i64 %n
  %object = load ptr, ptr %object.at
  %argument = getelementptr %Argument, ptr %arguments, i64 %n
  %data = call ptr @data_if_as_planned(ptr %object, ptr %argument, %Plan %p)
  %fits = icmp ne ptr %data, null
  br i1 %fits, label %compare, label %refuse
compare:
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %n
  store ptr %data, ptr %buffer.at
  %clash = call i1 @clashes_with_earlier(ptr %buffers, ptr %arguments, i64 %n)
  br i1 %clash, label %refuse, label %accept
accept:
  %next = add i64 %n, 1
  br label %each
ready:
  %rest = getelementptr ptr, ptr %buffers, i64 %count
  %addresses = extractvalue %Plan %p, 4
  %rest.bytes = shl i64 %others, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %rest, ptr %addresses, i64 %rest.bytes, i1 false)
  %kernel = extractvalue %Plan %p, 0
  %bytes = extractvalue %Plan %p, 1
  %sizes = extractvalue %Plan %p, 5
  %thread = call ptr @PyEval_SaveThread()
  %status = call i64 @run(ptr %kernel, ptr %buffers, ptr %sizes, i64 %bytes)
  call void @PyEval_RestoreThread(ptr %thread)
  br label %answer
refuse:
  br label %answer
answer:
  %code = phi i64 [%status, %ready], [-1, %refuse]
  %result = call ptr @PyLong_FromLongLong(i64 %code)
  ret ptr %result
}

define internal ptr @data_if_as_planned(ptr %object, ptr %argument, %Plan %p) nounwind {
entry:
  %header = extractvalue %Plan %p, 7
  %array.at = getelementptr i8, ptr %object, i64 %header
  %type.at = getelementptr ptr, ptr %array.at, i64 -1
  %type = load ptr, ptr %type.at
  %ndarray = extractvalue %Plan %p, 6
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %fields, label %no
fields:
  %array = load %Array, ptr %array.at
  %wanted = load %Argument, ptr %argument
  %dtype = extractvalue %Array %array, 5
  %wanted.dtype = extractvalue %Argument %wanted, 0
  %same.dtype = icmp eq ptr %dtype, %wanted.dtype
  %flags.narrow = extractvalue %Array %array, 6
  %flags = zext i32 %flags.narrow to i64
  %wanted.flags = extractvalue %Argument %wanted, 1
  %set = and i64 %flags, %wanted.flags
  %all.set = icmp eq i64 %set, %wanted.flags
  %rank.narrow = extractvalue %Array %array, 1
  %rank = zext i32 %rank.narrow to i64
  %wanted.rank = extractvalue %Argument %wanted, 2
  %same.rank = icmp eq i64 %rank, %wanted.rank
  %usable = and i1 %same.dtype, %all.set
  %comparable = and i1 %usable, %same.rank
  %shape = extractvalue %Array %array, 2
  %strides = extractvalue %Array %array, 3
  %wanted.numbers = extractvalue %Argument %wanted, 3
  %count = extractvalue %Argument %wanted, 4
  br i1 %comparable, label %each, label %no
each:
  %n = phi i64 [0, %fields], [%next, %number]
  %more = icmp ult i64 %n, %count
  br i1 %more, label %number, label %yes
number:
  %is.extent = icmp ult i64 %n, %rank
  %axis = sub i64 %n, %rank
  %extent.at = getelementptr i64, ptr %shape, i64 %n
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %has.at = select i1 %is.extent, ptr %extent.at, ptr %stride.at
  %needs.at = getelementptr i64, ptr %wanted.numbers, i64 %n
  %has = load i64, ptr %has.at
  %needs = load i64, ptr %needs.at
  %next = add i64 %n, 1
  %same = icmp eq i64 %has, %needs
  br i1 %same, label %each, label %no
yes:
  %data = extractvalue %Array %array, 0
  ret ptr %data
no:
  ret ptr null
}

; Whether argument %n is not the very memory of an earlier one that it should be; or else shares
; memory with one, and either is an output.
define internal i1 @clashes_with_earlier(ptr %buffers, ptr %arguments, i64 %n) nounwind {
entry:
  %mine = call %Memory @memory_of(ptr %buffers, ptr %arguments, i64 %n)
  %my.start = extractvalue %Memory %mine, 0
  %my.end = extractvalue %Memory %mine, 1
  %i.write = extractvalue %Memory %mine, 2
  %my.owner = extractvalue %Memory %mine, 3
  br label %each
each:
  %m = phi i64 [0, %entry], [%next, %compare]
  %more = icmp ult i64 %m, %n
  br i1 %more, label %compare, label %done
compare:
  %theirs = call %Memory @memory_of(ptr %buffers, ptr %arguments, i64 %m)
  %their.start = extractvalue %Memory %theirs, 0
  %their.end = extractvalue %Memory %theirs, 1
  %they.write = extractvalue %Memory %theirs, 2
  %their.owner = extractvalue %Memory %theirs, 3
  %writers = or i64 %i.write, %they.write
  %written = icmp ne i64 %writers, 0
  %starts.first = icmp ult ptr %my.start, %their.start
  %start = select i1 %starts.first, ptr %their.start, ptr %my.start
  %ends.first = icmp ult ptr %my.end, %their.end
  %end = select i1 %ends.first, ptr %my.end, ptr %their.end
  %meet = icmp ult ptr %start, %end
  %hazard = and i1 %meet, %written
  %are.one = icmp eq i64 %my.owner, %their.owner
  %apart = icmp ne ptr %my.start, %their.start
  %clash = select i1 %are.one, i1 %apart, i1 %hazard
  %next = add i64 %m, 1
  br i1 %clash, label %done, label %each
done:
  ret i1 %more
}

define internal %Memory @memory_of(ptr %buffers, ptr %arguments, i64 %n) nounwind {
  %data.at = getelementptr ptr, ptr %buffers, i64 %n
  %data = load ptr, ptr %data.at
  %argument.at = getelementptr %Argument, ptr %arguments, i64 %n
  %argument = load %Argument, ptr %argument.at
  %from = extractvalue %Argument %argument, 5
  %to = extractvalue %Argument %argument, 6
  %is.output = extractvalue %Argument %argument, 7
  %owner = extractvalue %Argument %argument, 8
  %start = getelementptr i8, ptr %data, i64 %from
  %end = getelementptr i8, ptr %data, i64 %to
  %with.start = insertvalue %Memory poison, ptr %start, 0
  %with.end = insertvalue %Memory %with.start, ptr %end, 1
  %with.role = insertvalue %Memory %with.end, i64 %is.output, 2
  %memory = insertvalue %Memory %with.role, i64 %owner, 3
  ret %Memory %memory
}

define internal i64 @run(ptr %kernel, ptr %buffers, ptr %sizes, i64 %bytes) nounwind {
entry:
  %none = icmp eq i64 %bytes, 0
  br i1 %none, label %bare, label %acquire
bare:
  %bare.status = call i32 %kernel(ptr %buffers, ptr %sizes, ptr null)
  %bare.code = zext i32 %bare.status to i64
  ret i64 %bare.code
acquire:
  %needed = add i64 %bytes, 64
  %block = call ptr @acquire_workspace(i64 %needed)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %fail, label %call
call:
  %workspace = getelementptr i8, ptr %block, i64 64
  %status = call i32 %kernel(ptr %buffers, ptr %sizes, ptr %workspace)
  %capacity = load i64, ptr %block
  %modest = icmp ule i64 %capacity, u0x10000000  ; 256 MiB
  %quarter = lshr i64 %capacity, 2
  %counted = call i64 @llvm.umax.i64(i64 %needed, i64 u0x400000)  ; 16 MiB are always worth keeping
  %oversized = icmp ult i64 %counted, %quarter
  %streak.at = getelementptr i64, ptr %block, i64 1
  %before = load i64, ptr %streak.at
  %longer = add i64 %before, 1
  %streak = select i1 %oversized, i64 %longer, i64 0
  store i64 %streak, ptr %streak.at
  %in.use = icmp slt i64 %streak, 100
  %wanted = and i1 %modest, %in.use
  br i1 %wanted, label %keep, label %release
keep:
  %displaced = atomicrmw xchg ptr @spare, ptr %block acq_rel
  br label %release
release:
  %unwanted = phi ptr [%displaced, %keep], [%block, %call]
  call void @free(ptr %unwanted)
  %code = zext i32 %status to i64
  ret i64 %code
fail:
  ret i64 -2
}

; Whole huge pages, so that a packed panel is contiguous in the physically indexed caches too.
define internal ptr @acquire_workspace(i64 %bytes) nounwind {
entry:
  %spare = atomicrmw xchg ptr @spare, ptr null acq_rel
  %exists = icmp ne ptr %spare, null
  br i1 %exists, label %measure, label %allocate
measure:
  %held = load i64, ptr %spare
  %enough = icmp uge i64 %held, %bytes
  br i1 %enough, label %reuse, label %allocate
reuse:
  ret ptr %spare
allocate:
  call void @free(ptr %spare)
  %over = add i64 %bytes, u0x1FFFFF
  %capacity = and i64 %over, -2097152
  %block = call ptr @aligned_alloc(i64 2097152, i64 %capacity)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %mark
mark:
  call i32 @madvise(ptr %block, i64 %capacity, i32 $MADV_HUGEPAGE)
  %header = insertvalue [2 x i64] zeroinitializer, i64 %capacity, 0
  store [2 x i64] %header, ptr %block
  br label %done
done:
  ret ptr %block
}

; Fills the spare workspace with NaNs, so that a kernel cannot profit from what another left there.
define void @tilewright_poison_workspace() nounwind {
entry:
  %block = atomicrmw xchg ptr @spare, ptr null acq_rel
  %exists = icmp ne ptr %block, null
  br i1 %exists, label %fill, label %done
fill:
  %capacity = load i64, ptr %block
  call void @llvm.memset.p0.i64(ptr %block, i8 -1, i64 %capacity, i1 false)
  store i64 %capacity, ptr %block
  %displaced = atomicrmw xchg ptr @spare, ptr %block acq_rel
  call void @free(ptr %displaced)
  br label %done
done:
  ret void
}

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
