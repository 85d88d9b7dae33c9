"""Reading AMD machine code, and the bound that follows from it."""

from jaxattn.tools.chips import bound, isa

CODE = """
; %bb.0:
	buffer_load_ushort v1, v0, s[0:3], 0 offen
.LBB0_1:                                ; =>This Loop Header: Depth=1
	v_mfma_f32_32x32x8_bf16 v[0:15], v[16:17], v[18:19], 0
	v_mfma_f32_32x32x8_bf16 v[0:15], v[16:17], v[18:19], 0
	v_mfma_f32_32x32x8_bf16 v[0:15], v[16:17], v[18:19], 0
.LBB0_2:                                ;   Parent Loop BB0_1 Depth=1
                                        ; =>  This Inner Loop Header: Depth=2
	buffer_load_dwordx4 v2, s[0:3], 0 offen lds
	s_waitcnt vmcnt(0)
	s_barrier
	ds_read2st64_b64 v[4:7], v3 offset1:8
	ds_read_b64_tr_b16 v[8:9], v3
	v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[8:9], v[0:3]
	v_mfma_f32_16x16x32_fp8_fp8 v[0:3], v[6:7], v[8:9], v[0:3]
	s_cbranch_scc1 .LBB0_4
; %bb.3:                                ;   in Loop: Header=BB0_2 Depth=2
	v_cndmask_b32_e32 v0, v0, v1, vcc
	ds_write_b32 v3, v0
.LBB0_4:                                ;   in Loop: Header=BB0_2 Depth=2
	v_exp_f32_e32 v0, v0
	v_pk_mul_f32 v[0:1], v[0:1], v[2:3]
	s_cbranch_scc0 .LBB0_2
; %bb.5:                                ;   in Loop: Header=BB0_1 Depth=1
	s_branch .LBB0_1
"""
LOOP = isa.main_loop(isa.read_blocks(CODE))


def test_the_main_loop_is_the_inner_one_with_its_accesses_by_width():
    assert [block.label for block in LOOP] == ["BB0_2", "bb.3", "BB0_4"]
    assert isa.widths(LOOP, "lds") == {16: 1, 8: 1, 4: 1} and isa.widths(LOOP, "global") == {16: 1}
    assert [len(isa.instructions(LOOP, kind)) for kind in ("matrix", "vector", "wait", "barrier")] == [2, 3, 1, 1]
    assert sum(x.copies_to_lds for x in isa.instructions(LOOP)) == 1


def test_the_bound_leaves_out_what_a_branch_may_skip():
    """Each product takes 16 cycles. Three instructions issue in 4, and the exponential in 16."""
    cycles = bound.cycles(LOOP, "gfx942", 64)
    assert cycles == (2 * 16, 3 * 4 + 16, 256 * 24 / 128, 256 * 16 / 64) and cycles.bound == 0.5
    assert bound.cycles(LOOP, "gfx1250", 32) is None
