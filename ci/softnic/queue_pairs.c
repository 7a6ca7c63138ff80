/* Queue pairs of every kind, and their states. */
#include "model.h"

enum {
	HASH_MASK = IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
	IPV4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4,
	IPV6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6,
	TCP = IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP,
	UDP = IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP,
};

/* Each source bit has its destination bit above it, and they come only as pairs. */
static int check_mlx4_hash(uint64_t fields)
{
	return (fields & 0x55) << 1 != (fields & 0xaa) || (fields & (TCP | UDP) && !(fields & (IPV4 | IPV6))) ? EOPNOTSUPP : 0;
}

static int check_hash(const struct ibv_qp_init_attr_ex *attr)
{
	static const struct ibv_qp_cap none;
	const struct table *table = (struct table *)attr->rwq_ind_tbl;
	uint64_t fields = attr->rx_hash_conf.rx_hash_fields_mask;

	if ((attr->comp_mask & HASH_MASK) != HASH_MASK || !table || attr->send_cq || attr->recv_cq || memcmp(&attr->cap, &none, sizeof(none)))
		return EINVAL;
	if (attr->rx_hash_conf.rx_hash_function != IBV_RX_HASH_FUNC_TOEPLITZ || fields & ~0xffULL)
		return EOPNOTSUPP;
	if (attr->rx_hash_conf.rx_hash_key_len != KEY_LEN)
		return model.mlx5 ? EINVAL : ENOTSUP;
	if (!model.mlx5)
		return check_mlx4_hash(fields);
	return (fields & IPV4 && fields & IPV6) || (fields & TCP && fields & UDP) || (!fields && table->size > 1) ? EINVAL : 0;
}

/* Checks what is asked for, and turns it into what is granted. */
static int grant(struct ibv_qp_init_attr_ex *attr)
{
	struct ibv_qp_cap *cap = &attr->cap;

	if (!attr->send_cq || !attr->recv_cq || attr->srq)
		return EINVAL;
	if (model.efa)
		return grant_efa(cap);
	if (cap->max_send_wr > MAX_WR || cap->max_recv_wr > MAX_WR || cap->max_send_sge > MAX_SGE ||
	    cap->max_recv_sge > MAX_SGE || cap->max_inline_data > MAX_INLINE)
		return EINVAL;
	/* mlx5 limits a send queue by its blocks, of which a request may take several. */
	if (model.mlx5 && cap->max_send_wr * ((4 + cap->max_send_sge + 3) / 4) > MAX_WR)
		return EINVAL;
	if (attr->qp_type != IBV_QPT_RAW_PACKET) {
		cap->max_send_wr = power_of_two(cap->max_send_wr);
		cap->max_recv_wr = power_of_two(cap->max_recv_wr);
	}
	return 0;
}

static bool exists(enum ibv_qp_type type, bool srd)
{
	if (model.efa)
		return type == IBV_QPT_UD || srd;
	return type == IBV_QPT_RC || type == IBV_QPT_UD || (type == IBV_QPT_RAW_PACKET && !model.no_raw_qp && !model.infiniband);
}

struct ibv_qp *create_qp(const char *call, struct ibv_context *ibv, struct ibv_qp_init_attr_ex *attr, bool srd)
{
	bool hashes = attr->comp_mask & HASH_MASK;
	LOCKED;
	int error = refusal(call, ibv);

	if (error || !(attr->comp_mask & IBV_QP_INIT_ATTR_PD))
		return fail(error ?: EINVAL);
	if (!exists(attr->qp_type, srd) || (hashes && attr->qp_type != IBV_QPT_RAW_PACKET) ||
	    attr->comp_mask & ~(HASH_MASK | IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS))
		return fail(EOPNOTSUPP);
	if ((error = model.no_net_raw && attr->qp_type == IBV_QPT_RAW_PACKET ? EPERM : hashes ? check_hash(attr) : grant(attr)))
		return fail(error);
	struct qp *qp = make(sizeof(*qp));

	qp->ibv = (struct ibv_qp){
		.context = ibv, .qp_context = attr->qp_context, .pd = attr->pd, .send_cq = attr->send_cq, .recv_cq = attr->recv_cq,
		.qp_num = new_handle(), .state = IBV_QPS_RESET, .qp_type = attr->qp_type,
	};
	if (hashes) {
		qp->table = (struct table *)attr->rwq_ind_tbl;
		qp->table->users++;
		qp->hash_fields = attr->rx_hash_conf.rx_hash_fields_mask;
		memcpy(qp->key, attr->rx_hash_conf.rx_hash_key, KEY_LEN);
	} else {
		qp->cap = attr->cap;
		qp->signal_all = attr->sq_sig_all;
		ring_init(&qp->rq, qp->cap.max_recv_wr, qp->cap.max_recv_sge, attr->pd, attr->recv_cq, qp->ibv.qp_num, false);
		ring_init(&qp->sq, qp->cap.max_send_wr, qp->cap.max_send_sge, attr->pd, attr->send_cq, qp->ibv.qp_num, true);
		qp->rq.strips_vlan = attr->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS && attr->create_flags & IBV_QP_CREATE_CVLAN_STRIPPING;
	}
	((struct pd *)attr->pd)->users++;
	LINK(context_of(ibv)->qps, qp);
	return &qp->ibv;
}

/* A force-loopback pair, with no rings yet. */
struct qp *make_devx_qp(struct pd *pd, struct cq *sent, struct cq *received)
{
	struct context *context = context_of(pd->ibv.context);
	struct qp *qp = make(sizeof(*qp));

	qp->ibv = (struct ibv_qp){ .context = pd->ibv.context, .pd = &pd->ibv, .qp_num = new_handle(), .state = IBV_QPS_RESET, .qp_type = IBV_QPT_RC };
	qp->devx = true;
	qp->attr.ah_attr.grh.dgid = gid_of(context->device);
	ring_init(&qp->rq, 0, 0, &pd->ibv, (struct ibv_cq *)received, qp->ibv.qp_num, false);
	ring_init(&qp->sq, 0, 0, &pd->ibv, (struct ibv_cq *)sent, qp->ibv.qp_num, true);
	pd->users++;
	LINK(context->qps, qp);
	return qp;
}

struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	return create_qp("ibv_create_qp_ex", context, attr, false);
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex all = {
		attr->qp_context, attr->send_cq, attr->recv_cq, attr->srq, attr->cap, attr->qp_type, attr->sq_sig_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	};
	struct ibv_qp *qp = create_qp("ibv_create_qp", pd->context, &all, false);

	attr->cap = all.cap;
	return qp;
}

/* None is made with the extended send operations. */
EXPORT struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp __attribute__((unused)))
{
	return NULL;
}

void qp_to_error(struct qp *qp)
{
	qp->ibv.state = IBV_QPS_ERR;
	ring_flush(&qp->rq);
	ring_flush(&qp->sq);
}

void enter_state(struct qp *qp, enum ibv_qp_state state)
{
	qp->ibv.state = state;
	qp->stalled_since = 0;
	if (state == IBV_QPS_ERR)
		qp_to_error(qp);
	if (state == IBV_QPS_RESET) {
		ring_reset(&qp->rq);
		ring_reset(&qp->sq);
	}
	wake_device_thread();
}

/* The attributes that a step forward needs, besides the state. */
static int needed(enum ibv_qp_type type, enum ibv_qp_state to)
{
	static const int raw[] = { [IBV_QPS_INIT] = IBV_QP_PORT, [IBV_QPS_RTS] = 0 };
	static const int datagram[] = { [IBV_QPS_INIT] = IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY, [IBV_QPS_RTS] = IBV_QP_SQ_PSN };
	static const int connected[] = {
		[IBV_QPS_INIT] = IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};

	return to > IBV_QPS_RTS ? 0 : (type == IBV_QPT_RAW_PACKET ? raw : type == IBV_QPT_RC ? connected : datagram)[to];
}

static bool are_valid(const struct ibv_qp_attr *attr, int mask)
{
	return !(mask & IBV_QP_PORT && attr->port_num != 1) && !(mask & IBV_QP_PKEY_INDEX && attr->pkey_index) &&
	       !(mask & IBV_QP_AV && !is_valid_path(&attr->ah_attr)) &&
	       !(mask & IBV_QP_PATH_MTU && (attr->path_mtu < IBV_MTU_256 || 128u << attr->path_mtu > packet_size())) &&
	       !(mask & IBV_QP_MAX_DEST_RD_ATOMIC && attr->max_dest_rd_atomic > 16) && !(mask & IBV_QP_MAX_QP_RD_ATOMIC && attr->max_rd_atomic > 16);
}

static void remember(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
#define KEEP(bit, field) if (mask & IBV_QP_##bit) qp->attr.field = attr->field
	KEEP(ACCESS_FLAGS, qp_access_flags); KEEP(QKEY, qkey); KEEP(AV, ah_attr); KEEP(PATH_MTU, path_mtu);
	KEEP(DEST_QPN, dest_qp_num); KEEP(RQ_PSN, rq_psn); KEEP(SQ_PSN, sq_psn); KEEP(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
	KEEP(TIMEOUT, timeout); KEEP(RETRY_CNT, retry_cnt); KEEP(RNR_RETRY, rnr_retry);
}

static int check_transition(const struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	enum ibv_qp_state from = qp->ibv.state, to = attr->qp_state;
	bool forward = to <= IBV_QPS_RTS && to == from + 1;

	if (qp->table && (model.mlx5 || !forward || to == IBV_QPS_RTS))
		return EOPNOTSUPP;
	if (!forward && to != IBV_QPS_RESET && !(to == IBV_QPS_ERR && from != IBV_QPS_RESET))
		return EINVAL;
	int optional = qp->ibv.qp_type == IBV_QPT_DRIVER && to == IBV_QPS_RTS ? IBV_QP_RNR_RETRY : 0;

	return (mask & ~optional) == (IBV_QP_STATE | needed(qp->ibv.qp_type, to)) && are_valid(attr, mask) ? 0 : EINVAL;
}

EXPORT int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask)
{
	struct qp *qp = (struct qp *)ibv;
	LOCKED;

	catch_up();
	int error = refusal("ibv_modify_qp", ibv->context) ?: check_transition(qp, attr, mask);

	if (error)
		return error;
	remember(qp, attr, mask);
	if (mask & IBV_QP_ACCESS_FLAGS && attr->qp_access_flags)
		tally("remote access");
	enter_state(qp, attr->qp_state);
	return 0;
}

EXPORT int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask __attribute__((unused)), struct ibv_qp_init_attr *init)
{
	struct qp *qp = (struct qp *)ibv;
	LOCKED;

	if (qp->table)
		return EOPNOTSUPP;
	*attr = qp->attr;
	attr->qp_state = attr->cur_qp_state = ibv->state;
	attr->cap = qp->cap;
	attr->port_num = 1;
	*init = (struct ibv_qp_init_attr){ ibv->qp_context, ibv->send_cq, ibv->recv_cq, NULL, qp->cap, ibv->qp_type, qp->signal_all };
	return 0;
}

void destroy_qp(struct qp *qp)
{
	if (qp->table) {
		qp->table->users--;
	} else {
		ring_destroy(&qp->rq);
		ring_destroy(&qp->sq);
	}
	((struct pd *)qp->ibv.pd)->users--;
	UNLINK(context_of(qp->ibv.context)->qps, qp);
	free(qp->page);
	unmake(qp);
}

EXPORT int ibv_destroy_qp(struct ibv_qp *ibv)
{
	LOCKED;
	if (((struct qp *)ibv)->flows)
		return EBUSY;
	destroy_qp((struct qp *)ibv);
	return 0;
}
