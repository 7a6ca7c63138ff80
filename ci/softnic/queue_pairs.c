/* Raw Ethernet queue pairs, plain and hash, and their states. */
#include "model.h"

enum {
	HASH_MASK = IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
	IPV4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4,
	IPV6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6,
	TCP = IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP,
	UDP = IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP,
};

static int check_mlx4_hash(const struct table *table, uint64_t fields)
{
	/* Each source bit has its destination bit above it, and they come only as pairs. */
	if ((fields & 0x55) << 1 != (fields & 0xaa) || (fields & (TCP | UDP) && !(fields & (IPV4 | IPV6))))
		return EOPNOTSUPP;
	for (unsigned i = 0; i < table->size; i++)
		if (table->entries[i]->ibv.wq_num != table->entries[0]->ibv.wq_num + i)
			return EINVAL;
	return table->entries[0]->ibv.wq_num % table->size ? EINVAL : 0;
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
		return check_mlx4_hash(table, fields);
	return (fields & IPV4 && fields & IPV6) || (fields & TCP && fields & UDP) || (!fields && table->size > 1) ? EINVAL : 0;
}

static int check_plain(const struct ibv_qp_init_attr_ex *attr)
{
	const struct ibv_qp_cap *cap = &attr->cap;
	bool too_big = cap->max_send_wr > MAX_WR || cap->max_recv_wr > MAX_WR || cap->max_send_sge > MAX_SGE ||
		       cap->max_recv_sge > MAX_SGE || cap->max_inline_data > MAX_INLINE;

	return too_big || !attr->send_cq || !attr->recv_cq || attr->srq ? EINVAL : 0;
}

static struct ibv_qp *create(const char *call, struct ibv_context *ibv, struct ibv_qp_init_attr_ex *attr)
{
	static uint32_t next_number = 0x40;
	bool hashes = attr->comp_mask & HASH_MASK;
	LOCKED;
	int error = refusal(call, ibv);

	if (error || !(attr->comp_mask & IBV_QP_INIT_ATTR_PD))
		return fail(error ?: EINVAL);
	if (attr->qp_type != IBV_QPT_RAW_PACKET || model.no_raw_qp || model.infiniband ||
	    attr->comp_mask & ~(HASH_MASK | IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS))
		return fail(EOPNOTSUPP);
	if ((error = model.no_net_raw ? EPERM : hashes ? check_hash(attr) : check_plain(attr)))
		return fail(error);
	struct qp *qp = make(sizeof(*qp));

	qp->ibv = (struct ibv_qp){
		.context = ibv, .qp_context = attr->qp_context, .pd = attr->pd, .send_cq = attr->send_cq, .recv_cq = attr->recv_cq,
		.qp_num = next_number++, .state = IBV_QPS_RESET, .qp_type = IBV_QPT_RAW_PACKET,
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
	}
	((struct pd *)attr->pd)->users++;
	LINK(context_of(ibv)->qps, qp);
	return &qp->ibv;
}

struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	return create("ibv_create_qp_ex", context, attr);
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex all = {
		attr->qp_context, attr->send_cq, attr->recv_cq, attr->srq, attr->cap, attr->qp_type, attr->sq_sig_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
	};

	return create("ibv_create_qp", pd->context, &all);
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

static int check_transition(const struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	enum ibv_qp_state from = qp->ibv.state, to = attr->qp_state;
	bool forward = to <= IBV_QPS_RTS && to == from + 1;

	if (qp->table && (model.mlx5 || !forward || to == IBV_QPS_RTS))
		return EOPNOTSUPP;
	if (!forward && to != IBV_QPS_RESET && !(to == IBV_QPS_ERR && from != IBV_QPS_RESET))
		return EINVAL;
	if (to == IBV_QPS_INIT)
		return mask == (IBV_QP_STATE | IBV_QP_PORT) && attr->port_num == 1 ? 0 : EINVAL;
	return mask == IBV_QP_STATE ? 0 : EINVAL;
}

EXPORT int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask)
{
	struct qp *qp = (struct qp *)ibv;
	LOCKED;

	catch_up();
	int error = refusal("ibv_modify_qp", ibv->context) ?: check_transition(qp, attr, mask);

	if (error)
		return error;
	ibv->state = attr->qp_state;
	if (ibv->state == IBV_QPS_ERR)
		qp_to_error(qp);
	if (ibv->state == IBV_QPS_RESET) {
		ring_reset(&qp->rq);
		ring_reset(&qp->sq);
	}
	return 0;
}

EXPORT int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask __attribute__((unused)), struct ibv_qp_init_attr *init)
{
	struct qp *qp = (struct qp *)ibv;
	LOCKED;

	if (qp->table)
		return EOPNOTSUPP;
	*attr = (struct ibv_qp_attr){ .qp_state = ibv->state, .cur_qp_state = ibv->state, .cap = qp->cap, .port_num = 1 };
	*init = (struct ibv_qp_init_attr){ ibv->qp_context, ibv->send_cq, ibv->recv_cq, NULL, qp->cap, ibv->qp_type, qp->signal_all };
	return 0;
}

EXPORT int ibv_destroy_qp(struct ibv_qp *ibv)
{
	struct qp *qp = (struct qp *)ibv;
	LOCKED;

	if (qp->flows)
		return EBUSY;
	if (qp->table) {
		qp->table->users--;
	} else {
		ring_destroy(&qp->rq);
		ring_destroy(&qp->sq);
	}
	((struct pd *)ibv->pd)->users--;
	UNLINK(context_of(ibv->context)->qps, qp);
	unmake(qp);
	return 0;
}
