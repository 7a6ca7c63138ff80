/* What is particular to EFA. Its limits here are plausible ones; a real device's are not published. */
#include "model.h"

#include <infiniband/efadv.h>

enum { MAX_SQ_WR = 4096, MAX_RQ_WR = 16384, MIN_SQ_WR = 32, MAX_SQ_SGE = 2, MAX_RQ_SGE = 3, INLINE_SIZE = 32 };

void describe_efa(struct ibv_device_attr_ex *all)
{
	struct ibv_device_attr *attr = &all->orig_attr;

	attr->vendor_id = 0x1d0f;
	attr->vendor_part_id = 0xefa0;
	attr->max_qp_wr = MAX_SQ_WR;
	attr->max_sge = MAX_SQ_SGE;
	attr->device_cap_flags = attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = all->max_wq_type_rq = 0;
	all->rss_caps = (struct ibv_rss_caps){ 0 };
}

EXPORT int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *out, uint32_t size)
{
	struct efadv_device_attr all = {
		.max_sq_wr = MAX_SQ_WR, .max_rq_wr = MAX_RQ_WR, .max_sq_sge = MAX_SQ_SGE, .max_rq_sge = MAX_RQ_SGE,
		.inline_buf_size = INLINE_SIZE, .device_caps = EFADV_DEVICE_ATTR_CAPS_RNR_RETRY,
	};
	LOCKED;
	int error = refusal("efadv_query_device", context) ?: !model.efa ? EOPNOTSUPP : size < offsetof(struct efadv_device_attr, reserved) ? EINVAL : 0;

	if (!error)
		memcpy(memset(out, 0, size), &all, size < sizeof(all) ? size : sizeof(all));
	return error;
}

/* Checks what is asked for, and turns it into what is granted. */
int grant_efa(struct ibv_qp_cap *cap)
{
	if (cap->max_send_wr > MAX_SQ_WR || cap->max_recv_wr > MAX_RQ_WR || cap->max_send_sge > MAX_SQ_SGE ||
	    cap->max_recv_sge > MAX_RQ_SGE || cap->max_inline_data > INLINE_SIZE)
		return EINVAL;
	cap->max_send_wr = power_of_two(cap->max_send_wr < MIN_SQ_WR ? MIN_SQ_WR : cap->max_send_wr);
	/* With no receive segments the provider divides by zero too. */
	cap->max_recv_wr = power_of_two(cap->max_recv_wr * cap->max_recv_sge) / cap->max_recv_sge;
	return 0;
}

EXPORT struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr, struct efadv_qp_init_attr *own, uint32_t size)
{
	static const struct efadv_qp_init_attr srd = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };

	if (!model.efa)
		return fail(EOPNOTSUPP);
	if (attr->qp_type != IBV_QPT_DRIVER || size != sizeof(srd) || memcmp(own, &srd, size))
		return fail(EINVAL);
	return create_qp("efadv_create_qp_ex", context, attr, true);
}
