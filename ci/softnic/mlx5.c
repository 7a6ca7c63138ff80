/* The kernel's driver for ConnectX-4 and later (hw/mlx5): contexts, UARs, the clock, and where the rings are. */
#include "model.h"

#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <time.h>

enum {
	BLOCK = 64, BLUEFLAME_REGISTER = 512, MAX_TSO = 1 << 16, UAR_TYPE_BF = 0,
	/* The device's counter has 41 bits, and ticks 156.25 million times a second. */
	CLOCK_BITS = 41, CLOCK_SHIFT = 23, CLOCK_MULTIPLIER = 53687091, CLOCK_PERIOD_NS = 16000000,
	IPV4 = MLX5_RX_HASH_SRC_IPV4 | MLX5_RX_HASH_DST_IPV4,
	IPV6 = MLX5_RX_HASH_SRC_IPV6 | MLX5_RX_HASH_DST_IPV6,
	TCP = MLX5_RX_HASH_SRC_PORT_TCP | MLX5_RX_HASH_DST_PORT_TCP,
	UDP = MLX5_RX_HASH_SRC_PORT_UDP | MLX5_RX_HASH_DST_PORT_UDP,
};

static uint64_t nanoseconds(void)
{
	struct timespec time;

	clock_gettime(CLOCK_REALTIME, &time);
	return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

static uint64_t ticks_at(uint64_t nanoseconds)
{
	return nanoseconds / 32 * 5 & ((1ULL << CLOCK_BITS) - 1);
}

uint64_t clock_ticks(void)
{
	return ticks_at(nanoseconds());
}

/* The kernel's last reading may be older or newer than a stamp. `sign` is odd while it is written. */
void update_clock(struct context *context)
{
	struct mlx5_ib_clock_info *info = (void *)context->pages.start;
	uint64_t then = nanoseconds() / CLOCK_PERIOD_NS * CLOCK_PERIOD_NS;
	uint32_t sign = info->sign;

	if (info->nsec == then)
		return;
	EXCHANGE(&info->sign, sign + 1);
	*info = (struct mlx5_ib_clock_info){ sign + 1, 0, then, ticks_at(then), 0, CLOCK_MULTIPLIER, CLOCK_SHIFT, (1ULL << CLOCK_BITS) - 1, CLOCK_PERIOD_NS };
	STORE(&info->sign, sign + 2);
}

/* `set_ucontext_resp` in main.c. */
static void describe_context(unsigned id)
{
	WRITE(id, struct mlx5_ib_alloc_ucontext_resp,
		  .qp_tab_size = 1 << 18, .bf_reg_size = model.no_blueflame ? 0 : BLUEFLAME_REGISTER, .cache_line_size = 64,
		  .max_sq_desc_sz = 1024, .max_rq_desc_sz = 512, .max_send_wqebb = MAX_WR, .max_recv_wr = MAX_WR, .num_ports = 1,
		  .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp), .cqe_version = 1,
		  .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
		  .eth_min_inline = MLX5_USER_INLINE_MODE_NONE + inline_mode(),
		  .clock_info_versions = 1 << MLX5_IB_CLOCK_INFO_V1, .log_uar_size = 12, .num_uars_per_page = 1);
}

/* For `ibv_import_device` (`UVERBS_METHOD_QUERY_CONTEXT` in core/uverbs_std_types_device.c). */
int mlx5_query_context(struct context *context)
{
	if (!model.mlx5 || !context->is_allocated)
		return model.mlx5 ? EINVAL : EOPNOTSUPP;
	WRITE(UVERBS_ATTR_QUERY_CONTEXT_NUM_COMP_VECTORS, uint32_t, 1);
	WRITE(UVERBS_ATTR_QUERY_CONTEXT_CORE_SUPPORT, uint64_t, IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS);
	describe_context(MLX5_IB_ATTR_QUERY_CONTEXT_RESP_UCTX);
	return 0;
}

/* `mlx5_ib_alloc_ucontext` in main.c. Without user contexts in the firmware, `mlx5_ib_devx_create` says EINVAL. */
static int alloc_context(struct context *context)
{
	READ_UHW(struct mlx5_ib_alloc_ucontext_req_v2, asked);

	context->devx = asked.flags & MLX5_IB_ALLOC_UCTX_DEVX;
	if ((context->devx && model.no_devx) || !(asked.lib_caps & MLX5_LIB_CAP_DYN_UAR))
		return EINVAL;
	context->pages = map_region(context, (uint64_t)MLX5_IB_MMAP_CLOCK_INFO << 8 << 12, PAGE);
	if (!context->pages.start)
		return ENOMEM;
	update_clock(context);
	describe_context(UVERBS_ATTR_UHW_OUT);
	return 0;
}

/* `mlx5_ib_query_device` in main.c. */
static void describe(struct ib_uverbs_ex_query_device_resp *all)
{
	all->base.fw_ver = (uint64_t)(model.connectx6dx ? 22 : model.connectx5 ? 16 : 14) << 32;
	all->rss_caps.max_rwq_indirection_table_size = MAX_TABLE;
	all->raw_packet_caps = IB_UVERBS_RAW_PACKET_CAP_CVLAN_STRIPPING | IB_UVERBS_RAW_PACKET_CAP_IP_CSUM;
	WRITE_UHW(struct mlx5_ib_query_device_resp,
		  .response_length = sizeof(struct mlx5_ib_query_device_resp),
		  .tso_caps = { MAX_TSO, 1 << IBV_QPT_RAW_PACKET },
		  .rss_caps = { .rx_hash_fields_mask = IPV4 | IPV6 | TCP | UDP | MLX5_RX_HASH_INNER, .rx_hash_function = MLX5_RX_HASH_FUNC_TOEPLITZ },
		  .cqe_comp_caps = { MAX_SESSION, MLX5_IB_CQE_RES_FORMAT_HASH },
		  .mlx5_ib_support_multi_pkt_send_wqes = has_multi_packet_send() ? MLX5_IB_ALLOW_MPW | MLX5_IB_SUPPORT_EMPW : 0);
}

struct uar *uar_numbered(struct context *context, uint32_t number)
{
	return FIND(uar, context, item->number == number);
}

static void release_uar(struct object *object)
{
	free_region(object->context, ((struct uar *)object)->page);
}

/* Without write combining there is no BlueFlame page (`MLX5_IB_METHOD_UAR_OBJ_ALLOC` in main.c). */
int alloc_uar(struct context *context)
{
	static uint16_t number;

	if (model.no_blueflame && number_attribute(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE) == UAR_TYPE_BF)
		return EOPNOTSUPP;
	struct region page = new_region(context, PAGE);

	if (!page.start)
		return ENOMEM;
	while (!++number || uar_numbered(context, number))
		continue;
	struct uar *uar = MAKE(uar, context);

	*uar = (struct uar){ uar->object, page, number };
	uar->object.release = release_uar;
	set_handle_attribute(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, uar->object.handle);
	WRITE(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, uint64_t, page.offset);
	WRITE(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, uint32_t, PAGE);
	WRITE(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, uint32_t, number);
	return 0;
}

/* `create_cq_user` in cq.c. */
static int create_mlx5_cq(struct cq *cq, uint32_t *entries)
{
	READ_UHW(struct mlx5_ib_create_cq, asked);
	struct uar *uar = asked.flags & MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX ? uar_numbered(cq->object.context, asked.uar_page_index) : NULL;

	if (!uar || (asked.cqe_size != 64 && asked.cqe_size != 128))
		return EINVAL;
	if ((cq->channel && model.no_cq_events) || (asked.cqe_comp_en && (asked.cqe_size != 64 || asked.cqe_comp_res_format != MLX5_IB_CQE_RES_FORMAT_HASH)))
		return EOPNOTSUPP;
	(cq->uar = uar)->object.users++;
	cq->entries = (uint8_t *)asked.buf_addr;
	cq->record = (uint32_t *)asked.db_addr;
	cq->count = power_of_two(*entries + 1);
	cq->stride = asked.cqe_size;
	cq->compresses = asked.cqe_comp_en;
	*entries = cq->count - 1;
	start_arming(cq);
	/* As if it had been in use for a long time. Only a program that reads the record can follow that. */
	cq->produced = model.near_wrap ? 0xffffff - 40 : 0;
	*cq->record = htobe32(cq->produced);
	WRITE_UHW(struct mlx5_ib_create_cq_resp, .cqn = cq->object.handle);
	return 0;
}

/* The record counts receives, and then sends. */
void mlx5_place_rings(struct qp *qp, uint8_t *receives, unsigned requests, unsigned stride, uint8_t *sends, unsigned blocks, uint32_t *record, uint32_t user_index)
{
	qp->rq.start = requests ? receives : NULL;
	qp->rq.count = requests;
	qp->rq.stride = stride;
	qp->rq.record = record;
	qp->sq.start = blocks ? sends : NULL;
	qp->sq.count = blocks;
	qp->sq.stride = BLOCK;
	qp->sq.record = record + 1;
	qp->rq.user_index = qp->sq.user_index = user_index;
}

/* `_create_user_qp` in qp.c. A raw queue pair's send ring has a buffer of its own. */
static int create_mlx5_qp(struct qp *qp)
{
	READ_UHW(struct mlx5_ib_create_qp, asked);
	struct uar *uar = asked.flags & MLX5_QP_FLAG_UAR_PAGE_INDEX ? uar_numbered(qp->object.context, asked.bfreg_index) : NULL;
	unsigned stride = 1u << asked.rq_wqe_shift;
	uint64_t sends = qp->type == IBV_QPT_RAW_PACKET ? asked.sq_buf_addr : asked.buf_addr + asked.rq_wqe_count * stride;

	if (!uar || asked.flags & MLX5_QP_FLAG_SIGNATURE || asked.sq_wqe_count > MAX_WR || asked.rq_wqe_count > MAX_WR)
		return EINVAL;
	(qp->uar = uar)->object.users++;
	mlx5_place_rings(qp, (uint8_t *)asked.buf_addr, asked.rq_wqe_count, stride, (uint8_t *)sends, asked.sq_wqe_count, (uint32_t *)asked.db_addr, asked.uidx);
	WRITE_UHW(struct mlx5_ib_create_qp_resp, .bfreg_index = 0);
	return 0;
}

/* One IP version and one transport in each (`create_rss_raw_qp_tir` in qp.c). */
static int create_hash_qp(struct qp *qp)
{
	READ_UHW(struct mlx5_ib_create_qp_rss, asked);
	uint64_t fields = asked.rx_hash_fields_mask;

	if (asked.rx_hash_function != MLX5_RX_HASH_FUNC_TOEPLITZ || fields & ~(0xffULL | MLX5_RX_HASH_INNER) ||
	    (fields & MLX5_RX_HASH_INNER && !(asked.flags & MLX5_QP_FLAG_TUNNEL_OFFLOADS)))
		return EOPNOTSUPP;
	if (asked.rx_key_len != KEY_LEN || (fields & IPV4 && fields & IPV6) || (fields & TCP && fields & UDP) || (!fields && qp->table->size > 1))
		return EINVAL;
	qp->hash_fields = fields;
	memcpy(qp->key, asked.rx_hash_key, KEY_LEN);
	WRITE_UHW(struct mlx5_ib_create_qp_resp, .bfreg_index = 0);
	return 0;
}

/* `prepare_user_rq` in qp.c. The model has no multi-packet receive queues. */
static int create_mlx5_wq(struct wq *wq, unsigned requests __attribute__((unused)), unsigned segments __attribute__((unused)))
{
	READ_UHW(struct mlx5_ib_create_wq, asked);

	if (asked.comp_mask || asked.flags)
		return EOPNOTSUPP;
	wq->ring.start = (uint8_t *)asked.buf_addr;
	wq->ring.record = (uint32_t *)asked.db_addr;
	wq->ring.count = asked.rq_wqe_count;
	wq->ring.stride = 1u << asked.rq_wqe_shift;
	wq->ring.user_index = asked.user_index;
	return 0;
}

const struct family mlx5_family = {
	0x15b3, MLX5_IB_UVERBS_ABI_VERSION,
	alloc_context, describe, create_mlx5_cq, create_mlx5_qp, create_hash_qp, create_mlx5_wq,
	mlx5_watch_doorbells, mlx5_peek_send, peek_connectx_receive, mlx5_write_cqe,
};
