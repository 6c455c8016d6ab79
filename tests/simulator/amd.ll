; AMD's intrinsics, as its manuals define them, for the simulator's PTX with up to 64 lanes.
target triple = "nvptx64-nvidia-cuda"

@hidden_arguments = internal addrspace(1) global [3 x i32] zeroinitializer

define internal i32 @amd.workitem.id.x() alwaysinline {
  %id = call i32 asm "mov.u32 $0, %tid.x;", "=r"()
  ret i32 %id
}

define internal i32 @amd.workgroup.id.x() alwaysinline {
  %id = call i32 asm "mov.u32 $0, %ctaid.x;", "=r"()
  ret i32 %id
}

define internal i32 @amd.workgroup.id.y() alwaysinline {
  %id = call i32 asm "mov.u32 $0, %ctaid.y;", "=r"()
  ret i32 %id
}

define internal i32 @amd.workgroup.id.z() alwaysinline {
  %id = call i32 asm "mov.u32 $0, %ctaid.z;", "=r"()
  ret i32 %id
}

; The hidden arguments start with the counts of workgroups.
define internal ptr @amd.implicitarg.ptr() alwaysinline {
  %start = addrspacecast ptr addrspace(1) @hidden_arguments to ptr
  call void asm sideeffect "st.u32 [$0], %nctaid.x; st.u32 [$0+4], %nctaid.y; st.u32 [$0+8], %nctaid.z;", "l,~{memory}"(ptr %start)
  ret ptr %start
}

define internal void @amd.s.barrier() alwaysinline convergent {
  call void asm sideeffect "bar.sync 0;", "~{memory}"() convergent
  ret void
}

define internal i32 @lane() alwaysinline {
  %lane = call i32 asm "mov.u32 $0, %laneid;", "=r"()
  ret i32 %lane
}

define internal i32 @from_lane(i32 %value, i32 %lane) alwaysinline convergent {
  %theirs = call i32 asm sideeffect "shfl.sync.idx.b32 $0, $1, $2, 63, -1;", "=r,r,r"(i32 %value, i32 %lane) convergent
  ret i32 %theirs
}

; These two add the number of set bits below the lane's own, in each half of a mask.
define internal i32 @amd.mbcnt.lo(i32 %mask, i32 %start) alwaysinline {
  %wide = zext i32 %mask to i64
  %sum = call i32 @bits_below(i64 %wide, i32 %start)
  ret i32 %sum
}

define internal i32 @amd.mbcnt.hi(i32 %mask, i32 %start) alwaysinline {
  %wide = zext i32 %mask to i64
  %high = shl i64 %wide, 32
  %sum = call i32 @bits_below(i64 %high, i32 %start)
  ret i32 %sum
}

define internal i32 @bits_below(i64 %mask, i32 %start) alwaysinline {
  %count = call i32 asm "bfe.u64 below0, $1, 0, %laneid; popc.b64 $0, below0;", "=r,l"(i64 %mask)
  %sum = add i32 %count, %start
  ret i32 %sum
}

define internal i32 @amd.ds.bpermute(i32 %address, i32 %value) alwaysinline convergent {
  %source = lshr i32 %address, 2
  %theirs = call i32 @from_lane(i32 %value, i32 %source)
  ret i32 %theirs
}

; Only the form with masks, in which the source is ((lane & a) | b) ^ c within 32 lanes.
define internal i32 @amd.ds.swizzle(i32 %value, i32 %pattern) alwaysinline convergent {
  %has_masks = icmp ult i32 %pattern, 32768
  call void @require(i1 %has_masks)
  %lane = call i32 @lane()
  %b = lshr i32 %pattern, 5
  %c = lshr i32 %pattern, 10
  %kept = and i32 %lane, %pattern
  %set = or i32 %kept, %b
  %flipped = xor i32 %set, %c
  %within = and i32 %flipped, 31
  %half = and i32 %lane, 32
  %source = or i32 %half, %within
  %theirs = call i32 @from_lane(i32 %value, i32 %source)
  ret i32 %theirs
}

; Each lane takes from the other row of 16, at the place that its four bits of the selectors name.
define internal i32 @amd.permlanex16.i32(i32 %old, i32 %value, i32 %low, i32 %high, i1 %inactive, i1 %bound) alwaysinline convergent {
  %lane = call i32 @lane()
  %eighth = and i32 %lane, 8
  %is_low = icmp eq i32 %eighth, 0
  %selectors = select i1 %is_low, i32 %low, i32 %high
  %place = and i32 %lane, 7
  %shift = shl i32 %place, 2
  %shifted = lshr i32 %selectors, %shift
  %within = and i32 %shifted, 15
  %row = and i32 %lane, 48
  %other = xor i32 %row, 16
  %source = or i32 %other, %within
  %theirs = call i32 @from_lane(i32 %value, i32 %source)
  ret i32 %theirs
}

; Only quad_perm, and row_xmask, with every row and bank enabled.
define internal i32 @amd.update.dpp.i32(i32 %old, i32 %value, i32 %control, i32 %rows, i32 %banks, i1 %bound) alwaysinline convergent {
  %is_quad = icmp ult i32 %control, 256
  %form = lshr i32 %control, 4
  %is_mask = icmp eq i32 %form, 22
  %is_known = or i1 %is_quad, %is_mask
  call void @require(i1 %is_known)
  %enabled = and i32 %rows, %banks
  %is_whole = icmp eq i32 %enabled, 15
  call void @require(i1 %is_whole)
  %lane = call i32 @lane()
  %place = and i32 %lane, 3
  %shift = shl i32 %place, 1
  %shifted = lshr i32 %control, %shift
  %within = and i32 %shifted, 3
  %quad = and i32 %lane, 60
  %in_quad = or i32 %quad, %within
  %mask = and i32 %control, 15
  %in_row = xor i32 %lane, %mask
  %source = select i1 %is_quad, i32 %in_quad, i32 %in_row
  %theirs = call i32 @from_lane(i32 %value, i32 %source)
  ret i32 %theirs
}

define internal void @require(i1 %condition) alwaysinline {
  call void asm sideeffect "@!$0 trap;", "b"(i1 %condition)
  ret void
}

define internal <4 x float> @amd.mfma.f32.16x16x16f16(<4 x half> %a, <4 x half> %b, <4 x float> %c, i32, i32, i32) alwaysinline convergent {
  %left = bitcast <4 x half> %a to i64
  %right = bitcast <4 x half> %b to i64
  %sums = call <4 x float> @mfma(i64 %left, i64 %right, <4 x float> %c, i32 0)
  ret <4 x float> %sums
}

define internal <4 x float> @amd.mfma.f32.16x16x16bf16.1k(<4 x i16> %a, <4 x i16> %b, <4 x float> %c, i32, i32, i32) alwaysinline convergent {
  %left = bitcast <4 x i16> %a to i64
  %right = bitcast <4 x i16> %b to i64
  %sums = call <4 x float> @mfma(i64 %left, i64 %right, <4 x float> %c, i32 1)
  ret <4 x float> %sums
}

define internal <4 x float> @mfma(i64 %left, i64 %right, <4 x float> %start, i32 %is_bf16) alwaysinline convergent {
  %pairs = bitcast <4 x float> %start to <2 x i64>
  %low = extractelement <2 x i64> %pairs, i32 0
  %high = extractelement <2 x i64> %pairs, i32 1
  %sums = call {i64, i64} asm sideeffect "mfma {$0, $1}, $2, $3, {$4, $5}, $6;", "=&l,=&l,l,l,l,l,r"(i64 %left, i64 %right, i64 %low, i64 %high, i32 %is_bf16) convergent
  %first = extractvalue {i64, i64} %sums, 0
  %second = extractvalue {i64, i64} %sums, 1
  %one = insertelement <2 x i64> poison, i64 %first, i32 0
  %both = insertelement <2 x i64> %one, i64 %second, i32 1
  %result = bitcast <2 x i64> %both to <4 x float>
  ret <4 x float> %result
}
