"""The register table of one NPU core.

Names and bit positions are those of Mesa's register database (Tomeu Vizoso, MIT licence). Address
and stride fields that start at bit 4 count 16-byte atoms.
"""

from pumice.isa.fields import REGISTERS, Block, Register

__all__ = ["CNA", "CORE", "DPU", "PC", "PPU", "PPU_RDMA", "RDMA", "REGISTERS"]


class PC(Block):
    """Fetches commands and starts the other blocks."""

    target = 0x0101

    VERSION = Register(0x0000, version=(31, 0))
    VERSION_NUM = Register(0x0004, version_num=(31, 0))
    OPERATION_ENABLE = Register(0x0008, op_en=0)
    BASE_ADDRESS = Register(0x0010, pc_source_addr=(31, 4), pc_sel=0)
    REGISTER_AMOUNTS = Register(0x0014, pc_data_amount=(15, 0))
    INTERRUPT_MASK = Register(
        0x0020,
        dma_write_error=13,
        dma_read_error=12,
        ppu_1=11,
        ppu_0=10,
        dpu_1=9,
        dpu_0=8,
        core_1=7,
        core_0=6,
        cna_csc_1=5,
        cna_csc_0=4,
        cna_weight_1=3,
        cna_weight_0=2,
        cna_feature_1=1,
        cna_feature_0=0,
    )
    INTERRUPT_CLEAR = Register(
        0x0024,
        dma_write_error=13,
        dma_read_error=12,
        ppu_1=11,
        ppu_0=10,
        dpu_1=9,
        dpu_0=8,
        core_1=7,
        core_0=6,
        cna_csc_1=5,
        cna_csc_0=4,
        cna_weight_1=3,
        cna_weight_0=2,
        cna_feature_1=1,
        cna_feature_0=0,
    )
    INTERRUPT_STATUS = Register(
        0x0028,
        dma_write_error=13,
        dma_read_error=12,
        ppu_1=11,
        ppu_0=10,
        dpu_1=9,
        dpu_0=8,
        core_1=7,
        core_0=6,
        cna_csc_1=5,
        cna_csc_0=4,
        cna_weight_1=3,
        cna_weight_0=2,
        cna_feature_1=1,
        cna_feature_0=0,
    )
    INTERRUPT_RAW_STATUS = Register(
        0x002C,
        dma_write_error=13,
        dma_read_error=12,
        ppu_1=11,
        ppu_0=10,
        dpu_1=9,
        dpu_0=8,
        core_1=7,
        core_0=6,
        cna_csc_1=5,
        cna_csc_0=4,
        cna_weight_1=3,
        cna_weight_0=2,
        cna_feature_1=1,
        cna_feature_0=0,
    )
    TASK_CON = Register(0x0030, task_count_clear=13, task_pp_en=12, task_number=(11, 0))
    TASK_DMA_BASE_ADDR = Register(0x0034, dma_base_addr=(31, 4))
    TASK_STATUS = Register(0x003C, task_status=(27, 0))


class CNA(Block):
    """Fetches features and weights into the convolution buffer."""

    target = 0x0201

    S_STATUS = Register(0x1000, status_1=(17, 16), status_0=(1, 0))
    S_POINTER = Register(
        0x1004,
        executer=16,
        executer_pp_clear=5,
        pointer_pp_clear=4,
        pointer_pp_mode=3,
        executer_pp_en=2,
        pointer_pp_en=1,
        pointer=0,
    )
    OPERATION_ENABLE = Register(0x1008, op_en=0)
    CONV_CON1 = Register(
        0x100C,
        nonalign_dma=30,
        group_line_off=29,
        deconv=16,
        argb_in=(15, 12),
        proc_precision=(9, 7),
        in_precision=(6, 4),
        conv_mode=(3, 0),
    )
    CONV_CON2 = Register(
        0x1010,
        kernel_group=(23, 16),
        feature_grains=(13, 4),
        csc_wo_en=2,
        csc_do_en=1,
        cmd_fifo_srst=0,
    )
    CONV_CON3 = Register(
        0x1014,
        nn_mode=(30, 28),
        atrous_y_dilation=(25, 21),
        atrous_x_dilation=(20, 16),
        deconv_y_stride=(13, 11),
        deconv_x_stride=(10, 8),
        conv_y_stride=(5, 3),
        conv_x_stride=(2, 0),
    )
    DATA_SIZE0 = Register(0x1020, datain_width=(26, 16), datain_height=(10, 0))
    DATA_SIZE1 = Register(0x1024, datain_channel_real=(29, 16), datain_channel=(15, 0))
    DATA_SIZE2 = Register(0x1028, dataout_width=(10, 0))
    DATA_SIZE3 = Register(0x102C, surf_mode=(23, 22), dataout_atomics=(21, 0))
    WEIGHT_SIZE0 = Register(0x1030, weight_bytes=(31, 0))
    WEIGHT_SIZE1 = Register(0x1034, weight_bytes_per_kernel=(18, 0))
    WEIGHT_SIZE2 = Register(
        0x1038, weight_width=(28, 24), weight_height=(20, 16), weight_kernels=(13, 0)
    )
    CBUF_CON0 = Register(
        0x1040,
        weight_reuse=13,
        data_reuse=12,
        fc_data_bank=(10, 8),
        weight_bank=(7, 4),
        data_bank=(3, 0),
    )
    CBUF_CON1 = Register(0x1044, data_entries=(13, 0))
    CVT_CON0 = Register(
        0x104C,
        cvt_truncate_3=(27, 22),
        cvt_truncate_2=(21, 16),
        cvt_truncate_1=(15, 10),
        cvt_truncate_0=(9, 4),
        data_sign=3,
        round_type=2,
        cvt_type=1,
        cvt_bypass=0,
    )
    CVT_CON1 = Register(0x1050, cvt_scale0=(31, 16), cvt_offset0=(15, 0))
    CVT_CON2 = Register(0x1054, cvt_scale1=(31, 16), cvt_offset1=(15, 0))
    CVT_CON3 = Register(0x1058, cvt_scale2=(31, 16), cvt_offset2=(15, 0))
    CVT_CON4 = Register(0x105C, cvt_scale3=(31, 16), cvt_offset3=(15, 0))
    FC_CON0 = Register(0x1060, fc_skip_data=(31, 16), fc_skip_en=0)
    FC_CON1 = Register(0x1064, data_offset=(16, 0))
    PAD_CON0 = Register(0x1068, pad_left=(7, 4), pad_top=(3, 0))
    FEATURE_DATA_ADDR = Register(0x1070, feature_base_addr=(31, 0))
    FC_CON2 = Register(0x1074, weight_offset=(16, 0))
    DMA_CON0 = Register(0x1078, ov4k_bypass=31, weight_burst_len=(19, 16), data_burst_len=(3, 0))
    DMA_CON1 = Register(0x107C, line_stride=(27, 0))
    DMA_CON2 = Register(0x1080, surf_stride=(27, 0))
    FC_DATA_SIZE0 = Register(0x1084, dma_width=(29, 16), dma_height=(10, 0))
    FC_DATA_SIZE1 = Register(0x1088, dma_channel=(15, 0))
    CLK_GATE = Register(
        0x1090,
        cbuf_cs_disable_clkgate=4,
        csc_disable_clkgate=2,
        cna_weight_disable_clkgate=1,
        cna_feature_disable_clkgate=0,
    )
    DCOMP_CTRL = Register(0x1100, wt_dec_bypass=3, decomp_control=(2, 0))
    DCOMP_REGNUM = Register(0x1104, dcomp_regnum=(31, 0))
    DCOMP_ADDR0 = Register(0x1110, decompress_addr0=(31, 0))
    DCOMP_AMOUNT0 = Register(0x1140, dcomp_amount0=(31, 0))
    DCOMP_AMOUNT1 = Register(0x1144, dcomp_amount1=(31, 0))
    DCOMP_AMOUNT2 = Register(0x1148, dcomp_amount2=(31, 0))
    DCOMP_AMOUNT3 = Register(0x114C, dcomp_amount3=(31, 0))
    DCOMP_AMOUNT4 = Register(0x1150, dcomp_amount4=(31, 0))
    DCOMP_AMOUNT5 = Register(0x1154, dcomp_amount5=(31, 0))
    DCOMP_AMOUNT6 = Register(0x1158, dcomp_amount6=(31, 0))
    DCOMP_AMOUNT7 = Register(0x115C, dcomp_amount7=(31, 0))
    DCOMP_AMOUNT8 = Register(0x1160, dcomp_amount8=(31, 0))
    DCOMP_AMOUNT9 = Register(0x1164, dcomp_amount9=(31, 0))
    DCOMP_AMOUNT10 = Register(0x1168, dcomp_amount10=(31, 0))
    DCOMP_AMOUNT11 = Register(0x116C, dcomp_amount11=(31, 0))
    DCOMP_AMOUNT12 = Register(0x1170, dcomp_amount12=(31, 0))
    DCOMP_AMOUNT13 = Register(0x1174, dcomp_amount13=(31, 0))
    DCOMP_AMOUNT14 = Register(0x1178, dcomp_amount14=(31, 0))
    DCOMP_AMOUNT15 = Register(0x117C, dcomp_amount15=(31, 0))
    CVT_CON5 = Register(0x1180, per_channel_cvt_en=(31, 0))
    PAD_CON1 = Register(0x1184, pad_value=(31, 0))


class CORE(Block):
    """The MAC array."""

    target = 0x0801

    S_STATUS = Register(0x3000, status_1=(17, 16), status_0=(1, 0))
    S_POINTER = Register(
        0x3004,
        executer=16,
        executer_pp_clear=5,
        pointer_pp_clear=4,
        pointer_pp_mode=3,
        executer_pp_en=2,
        pointer_pp_en=1,
        pointer=0,
    )
    OPERATION_ENABLE = Register(0x3008, op_en=0)
    MAC_GATING = Register(0x300C, slcg_op_en=(26, 0))
    MISC_CFG = Register(0x3010, soft_gating=(19, 14), proc_precision=(10, 8), dw_en=1, qd_en=0)
    DATAOUT_SIZE_0 = Register(0x3014, dataout_height=(31, 16), dataout_width=(15, 0))
    DATAOUT_SIZE_1 = Register(0x3018, dataout_channel=(15, 0))
    CLIP_TRUNCATE = Register(0x301C, round_type=6, clip_truncate=(4, 0))
    UNNAMED_3030 = Register(0x3030, value=(31, 0))


class DPU(Block):
    """The output stage: BS, BN, EW, the lookup table, the converter and the writer."""

    target = 0x1001

    S_STATUS = Register(0x4000, status_1=(17, 16), status_0=(1, 0))
    S_POINTER = Register(
        0x4004,
        executer=16,
        executer_pp_clear=5,
        pointer_pp_clear=4,
        pointer_pp_mode=3,
        executer_pp_en=2,
        pointer_pp_en=1,
        pointer=0,
    )
    OPERATION_ENABLE = Register(0x4008, op_en=0)
    FEATURE_MODE_CFG = Register(
        0x400C,
        comb_use=31,
        tp_en=30,
        rgp_type=(29, 26),
        nonalign=25,
        surf_len=(24, 9),
        burst_len=(8, 5),
        conv_mode=(4, 3),
        output_mode=(2, 1),
        flying_mode=0,
    )
    DATA_FORMAT = Register(
        0x4010,
        out_precision=(31, 29),
        in_precision=(28, 26),
        ew_truncate_neg=(25, 16),
        bn_mul_shift_value_neg=(15, 10),
        bs_mul_shift_value_neg=(9, 4),
        mc_surf_out=3,
        proc_precision=(2, 0),
    )
    OFFSET_PEND = Register(0x4014, offset_pend=(15, 0))
    DST_BASE_ADDR = Register(0x4020, dst_base_addr=(31, 0))
    DST_SURF_STRIDE = Register(0x4024, dst_surf_stride=(31, 4))
    DATA_CUBE_WIDTH = Register(0x4030, width=(12, 0))
    DATA_CUBE_HEIGHT = Register(0x4034, minmax_ctl=(24, 22), height=(12, 0))
    DATA_CUBE_NOTCH_ADDR = Register(0x4038, notch_addr_1=(28, 16), notch_addr_0=(12, 0))
    DATA_CUBE_CHANNEL = Register(0x403C, orig_channel=(28, 16), channel=(12, 0))
    BS_CFG = Register(
        0x4040,
        bs_alu_algo=(19, 16),
        bs_alu_src=8,
        bs_relux_en=7,
        bs_relu_bypass=6,
        bs_mul_prelu=5,
        bs_mul_bypass=4,
        bs_alu_bypass=1,
        bs_bypass=0,
    )
    BS_ALU_CFG = Register(0x4044, bs_alu_operand=(31, 0))
    BS_MUL_CFG = Register(
        0x4048, bs_mul_operand=(31, 16), bs_mul_shift_value=(13, 8), bs_truncate_src=1, bs_mul_src=0
    )
    BS_RELUX_CMP_VALUE = Register(0x404C, bs_relux_cmp_dat=(31, 0))
    BS_OW_CFG = Register(
        0x4050,
        rgp_cnter=(31, 28),
        tp_org_en=27,
        size_e_2=(10, 8),
        size_e_1=(7, 5),
        size_e_0=(4, 2),
        od_bypass=1,
        ow_src=0,
    )
    BS_OW_OP = Register(0x4054, ow_op=(15, 0))
    WDMA_SIZE_0 = Register(0x4058, tp_precision=27, size_c_wdma=(26, 16), channel_wdma=(12, 0))
    WDMA_SIZE_1 = Register(0x405C, height_wdma=(28, 16), width_wdma=(12, 0))
    BN_CFG = Register(
        0x4060,
        bn_alu_algo=(19, 16),
        bn_alu_src=8,
        bn_relux_en=7,
        bn_relu_bypass=6,
        bn_mul_prelu=5,
        bn_mul_bypass=4,
        bn_alu_bypass=1,
        bn_bypass=0,
    )
    BN_ALU_CFG = Register(0x4064, bn_alu_operand=(31, 0))
    BN_MUL_CFG = Register(
        0x4068, bn_mul_operand=(31, 16), bn_mul_shift_value=(13, 8), bn_truncate_src=1, bn_mul_src=0
    )
    BN_RELUX_CMP_VALUE = Register(0x406C, bn_relux_cmp_dat=(31, 0))
    EW_CFG = Register(
        0x4070,
        ew_cvt_type=31,
        ew_cvt_round=30,
        ew_data_mode=(29, 28),
        edata_size=(23, 22),
        ew_equal_en=21,
        ew_binary_en=20,
        ew_alu_algo=(19, 16),
        ew_relux_en=10,
        ew_relu_bypass=9,
        ew_op_cvt_bypass=8,
        ew_lut_bypass=7,
        ew_op_src=6,
        ew_mul_prelu=5,
        ew_op_type=2,
        ew_op_bypass=1,
        ew_bypass=0,
    )
    EW_CVT_OFFSET_VALUE = Register(0x4074, ew_op_cvt_offset=(31, 0))
    EW_CVT_SCALE_VALUE = Register(
        0x4078, ew_truncate=(31, 22), ew_op_cvt_shift=(21, 16), ew_op_cvt_scale=(15, 0)
    )
    EW_RELUX_CMP_VALUE = Register(0x407C, ew_relux_cmp_dat=(31, 0))
    OUT_CVT_OFFSET = Register(0x4080, out_cvt_offset=(31, 0))
    OUT_CVT_SCALE = Register(0x4084, fp32tofp16_en=16, out_cvt_scale=(15, 0))
    OUT_CVT_SHIFT = Register(
        0x4088, cvt_type=31, cvt_round=30, minus_exp=(19, 12), out_cvt_shift=(11, 0)
    )
    EW_OP_VALUE_0 = Register(0x4090, ew_operand_0=(31, 0))
    EW_OP_VALUE_1 = Register(0x4094, ew_operand_1=(31, 0))
    EW_OP_VALUE_2 = Register(0x4098, ew_operand_2=(31, 0))
    EW_OP_VALUE_3 = Register(0x409C, ew_operand_3=(31, 0))
    EW_OP_VALUE_4 = Register(0x40A0, ew_operand_4=(31, 0))
    EW_OP_VALUE_5 = Register(0x40A4, ew_operand_5=(31, 0))
    EW_OP_VALUE_6 = Register(0x40A8, ew_operand_6=(31, 0))
    EW_OP_VALUE_7 = Register(0x40AC, ew_operand_7=(31, 0))
    SURFACE_ADD = Register(0x40C0, surf_add=(31, 4))
    UNNAMED_40C4 = Register(0x40C4, value=(31, 0))
    LUT_ACCESS_CFG = Register(0x4100, lut_access_type=17, lut_table_id=16, lut_addr=(9, 0))
    LUT_ACCESS_DATA = Register(0x4104, lut_access_data=(15, 0))
    LUT_CFG = Register(
        0x4108,
        lut_cal_sel=7,
        lut_hybrid_priority=6,
        lut_oflow_priority=5,
        lut_uflow_priority=4,
        lut_lo_le_mux=(3, 2),
        lut_expand_en=1,
        lut_road_sel=0,
    )
    LUT_INFO = Register(0x410C, lut_lo_index_select=(23, 16), lut_le_index_select=(15, 8))
    LUT_LE_START = Register(0x4110, lut_le_start=(31, 0))
    LUT_LE_END = Register(0x4114, lut_le_end=(31, 0))
    LUT_LO_START = Register(0x4118, lut_lo_start=(31, 0))
    LUT_LO_END = Register(0x411C, lut_lo_end=(31, 0))
    LUT_LE_SLOPE_SCALE = Register(
        0x4120, lut_le_slope_oflow_scale=(31, 16), lut_le_slope_uflow_scale=(15, 0)
    )
    LUT_LE_SLOPE_SHIFT = Register(
        0x4124, lut_le_slope_oflow_shift=(9, 5), lut_le_slope_uflow_shift=(4, 0)
    )
    LUT_LO_SLOPE_SCALE = Register(
        0x4128, lut_lo_slope_oflow_scale=(31, 16), lut_lo_slope_uflow_scale=(15, 0)
    )
    LUT_LO_SLOPE_SHIFT = Register(
        0x412C, lut_lo_slope_oflow_shift=(9, 5), lut_lo_slope_uflow_shift=(4, 0)
    )


class RDMA(Block):
    """The DPU's readers. The manual calls this block DPU_RDMA."""

    target = 0x2001

    S_STATUS = Register(0x5000, status_1=(17, 16), status_0=(1, 0))
    S_POINTER = Register(
        0x5004,
        executer=16,
        executer_pp_clear=5,
        pointer_pp_clear=4,
        pointer_pp_mode=3,
        executer_pp_en=2,
        pointer_pp_en=1,
        pointer=0,
    )
    OPERATION_ENABLE = Register(0x5008, op_en=0)
    DATA_CUBE_WIDTH = Register(0x500C, width=(12, 0))
    DATA_CUBE_HEIGHT = Register(0x5010, ew_line_notch_addr=(28, 16), height=(12, 0))
    DATA_CUBE_CHANNEL = Register(0x5014, channel=(12, 0))
    SRC_BASE_ADDR = Register(0x5018, src_base_addr=(31, 0))
    BRDMA_CFG = Register(0x501C, brdma_data_use=(4, 1))
    BS_BASE_ADDR = Register(0x5020, bs_base_addr=(31, 0))
    NRDMA_CFG = Register(0x5028, nrdma_data_use=(4, 1))
    BN_BASE_ADDR = Register(0x502C, bn_base_addr=(31, 0))
    ERDMA_CFG = Register(
        0x5034,
        erdma_data_mode=(31, 30),
        erdma_surf_mode=29,
        erdma_nonalign=28,
        erdma_data_size=(3, 2),
        ov4k_bypass=1,
        erdma_disable=0,
    )
    EW_BASE_ADDR = Register(0x5038, ew_base_addr=(31, 0))
    EW_SURF_STRIDE = Register(0x5040, ew_surf_stride=(31, 4))
    FEATURE_MODE_CFG = Register(
        0x5044,
        in_precision=(17, 15),
        burst_len=(14, 11),
        comb_use=(10, 8),
        proc_precision=(7, 5),
        mrdma_disable=4,
        mrdma_fp16tofp32_en=3,
        conv_mode=(2, 1),
        flying_mode=0,
    )
    SRC_DMA_CFG = Register(
        0x5048,
        line_notch_addr=(31, 19),
        pooling_method=13,
        unpooling_en=12,
        kernel_stride_height=(11, 9),
        kernel_stride_width=(8, 6),
        kernel_height=(5, 3),
        kernel_width=(2, 0),
    )
    SURF_NOTCH = Register(0x504C, surf_notch_addr=(31, 4))
    PAD_CFG = Register(0x5064, pad_value=(31, 16), pad_top=(6, 4), pad_left=(2, 0))
    WEIGHT = Register(
        0x5068, e_weight=(31, 24), n_weight=(23, 16), b_weight=(15, 8), m_weight=(7, 0)
    )
    EW_SURF_NOTCH = Register(0x506C, ew_surf_notch=(31, 4))


class PPU(Block):
    """The pooling unit."""

    target = 0x4001

    S_STATUS = Register(0x6000, status_1=(17, 16), status_0=(1, 0))
    S_POINTER = Register(
        0x6004,
        executer=16,
        executer_pp_clear=5,
        pointer_pp_clear=4,
        pointer_pp_mode=3,
        executer_pp_en=2,
        pointer_pp_en=1,
        pointer=0,
    )
    OPERATION_ENABLE = Register(0x6008, op_en=0)
    DATA_CUBE_IN_WIDTH = Register(0x600C, cube_in_width=(12, 0))
    DATA_CUBE_IN_HEIGHT = Register(0x6010, cube_in_height=(12, 0))
    DATA_CUBE_IN_CHANNEL = Register(0x6014, cube_in_channel=(12, 0))
    DATA_CUBE_OUT_WIDTH = Register(0x6018, cube_out_width=(12, 0))
    DATA_CUBE_OUT_HEIGHT = Register(0x601C, cube_out_height=(12, 0))
    DATA_CUBE_OUT_CHANNEL = Register(0x6020, cube_out_channel=(12, 0))
    OPERATION_MODE_CFG = Register(
        0x6024,
        index_en=30,
        notch_addr=(28, 16),
        use_cnt=(7, 5),
        flying_mode=4,
        pooling_method=(1, 0),
    )
    POOLING_KERNEL_CFG = Register(
        0x6034,
        kernel_stride_height=(23, 20),
        kernel_stride_width=(19, 16),
        kernel_height=(11, 8),
        kernel_width=(3, 0),
    )
    RECIP_KERNEL_WIDTH = Register(0x6038, recip_kernel_width=(16, 0))
    RECIP_KERNEL_HEIGHT = Register(0x603C, recip_kernel_height=(16, 0))
    POOLING_PADDING_CFG = Register(
        0x6040, pad_bottom=(14, 12), pad_right=(10, 8), pad_top=(6, 4), pad_left=(2, 0)
    )
    PADDING_VALUE_1_CFG = Register(0x6044, pad_value_0=(31, 0))
    PADDING_VALUE_2_CFG = Register(0x6048, pad_value_1=(2, 0))
    DST_BASE_ADDR = Register(0x6070, dst_base_addr=(31, 0))
    DST_SURF_STRIDE = Register(0x607C, dst_surf_stride=(31, 4))
    DATA_FORMAT = Register(0x6084, index_add=(31, 4), dpu_flyin=3, proc_precision=(2, 0))
    MISC_CTRL = Register(0x60DC, surf_len=(31, 16), mc_surf_out=8, nonalign=7, burst_len=(3, 0))


class PPU_RDMA(Block):
    """The pooling unit's reader."""

    target = 0x8001

    S_STATUS = Register(0x7000, status_1=(17, 16), status_0=(1, 0))
    S_POINTER = Register(
        0x7004,
        executer=16,
        executer_pp_clear=5,
        pointer_pp_clear=4,
        pointer_pp_mode=3,
        executer_pp_en=2,
        pointer_pp_en=1,
        pointer=0,
    )
    OPERATION_ENABLE = Register(0x7008, op_en=0)
    CUBE_IN_WIDTH = Register(0x700C, cube_in_width=(12, 0))
    CUBE_IN_HEIGHT = Register(0x7010, cube_in_height=(12, 0))
    CUBE_IN_CHANNEL = Register(0x7014, cube_in_channel=(12, 0))
    SRC_BASE_ADDR = Register(0x701C, src_base_addr=(31, 0))
    SRC_LINE_STRIDE = Register(0x7024, src_line_stride=(31, 4))
    SRC_SURF_STRIDE = Register(0x7028, src_surf_stride=(31, 4))
    DATA_FORMAT = Register(0x7030, in_precision=(1, 0))
