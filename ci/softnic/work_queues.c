/* The children of an RSS parent, and the tables that lead to them. */
#include "model.h"

EXPORT int mlx4dv_set_context_attr(struct ibv_context *context, int kind, void *value)
{
	LOCKED;
	int error = refusal("mlx4dv_set_context_attr", context);

	if (error || kind != 0)
		return error ?: ENOTSUP;
	context_of(context)->next_range = 1u << *(uint8_t *)value;
	return 0;
}

/* The number for a new work queue, or 0 if it asks for a new range while one is open. */
static uint32_t take_number(struct context *context)
{
	unsigned wanted = context->next_range;

	context->next_range = 0;
	if (wanted > 1 && context->range_left)
		return 0;
	if (!context->range_left) {
		context->range_left = wanted ?: 1;
		/* Ranges are aligned, and by no promise adjacent. */
		context->next_wq_number = (context->next_wq_number / context->range_left + 2) * context->range_left;
	}
	context->range_left--;
	return context->next_wq_number++;
}

struct ibv_wq *create_wq(struct ibv_context *ibv, struct ibv_wq_init_attr *attr)
{
	struct context *context = context_of(ibv);
	unsigned flags = attr->comp_mask ? attr->create_flags : 0;
	LOCKED;
	int error = refusal("ibv_create_wq", ibv);

	if (error || attr->wq_type != IBV_WQT_RQ || attr->comp_mask & ~IBV_WQ_INIT_ATTR_FLAGS || flags & ~(model.mlx5 ? IBV_WQ_FLAGS_CVLAN_STRIPPING : 0u) || model.no_raw_qp || model.efa)
		return fail(error ?: ENOTSUP);
	/* The mlx4 provider accepts any size, and then masks with it. Here that mistake shows. */
	if (!model.mlx5 && (attr->max_wr != power_of_two(attr->max_wr) || attr->max_sge != power_of_two(attr->max_sge)))
		return fail(EINVAL);
	uint32_t number = attr->max_wr <= MAX_WR && attr->max_sge <= MAX_SGE ? take_number(context) : 0;

	if (!number)
		return fail(EINVAL);
	struct wq *wq = make(sizeof(*wq));

	wq->ibv = (struct ibv_wq){
		.context = ibv, .pd = attr->pd, .cq = attr->cq, .wq_num = number, .state = IBV_WQS_RESET,
		.wq_type = IBV_WQT_RQ, .post_recv = post_wq_recv,
	};
	ring_init(&wq->ring, attr->max_wr, attr->max_sge, attr->pd, attr->cq, number, false);
	wq->ring.strips_vlan = flags;
	wq->ring.pd->users++;
	LINK(context->wqs, wq);
	return &wq->ibv;
}

void wq_to_error(struct wq *wq)
{
	wq->ibv.state = IBV_WQS_ERR;
	ring_flush(&wq->ring);
}

int modify_wq(struct ibv_wq *ibv, struct ibv_wq_attr *attr)
{
	struct wq *wq = (struct wq *)ibv;
	LOCKED;

	catch_up();
	enum ibv_wq_state from = ibv->state, to = attr->wq_state;
	int error = refusal("ibv_modify_wq", ibv->context);

	if (error || attr->attr_mask != IBV_WQ_ATTR_STATE || to > IBV_WQS_ERR ||
	    (from == IBV_WQS_ERR && to == IBV_WQS_RDY) || (from == IBV_WQS_RESET && (to == IBV_WQS_ERR || (model.mlx5 && to == IBV_WQS_RESET))))
		return error ?: EINVAL;
	ibv->state = to;
	if (to == IBV_WQS_ERR)
		wq_to_error(wq);
	/* mlx5 forgets what was posted too early. */
	if (to == IBV_WQS_RESET || (model.mlx5 && from == IBV_WQS_RESET))
		ring_reset(&wq->ring);
	return 0;
}

int destroy_wq(struct ibv_wq *ibv)
{
	struct wq *wq = (struct wq *)ibv;
	struct context *context = context_of(ibv->context);
	LOCKED;

	if (wq->users)
		return EBUSY;
	context->range_left = 0;
	wq->ring.pd->users--;
	ring_destroy(&wq->ring);
	UNLINK(context->wqs, wq);
	unmake(wq);
	return 0;
}

/* mlx4 knows a table by its first number alone. */
static bool is_one_range(struct ibv_wq *const *entries, unsigned size)
{
	for (unsigned i = 0; i < size; i++)
		if (entries[i]->wq_num != entries[0]->wq_num + i)
			return false;
	return entries[0]->wq_num % size == 0;
}

struct ibv_rwq_ind_table *create_table(struct ibv_context *context, struct ibv_rwq_ind_table_init_attr *attr)
{
	LOCKED;
	int error = refusal("ibv_create_rwq_ind_table", context);

	if (error || attr->comp_mask || attr->log_ind_tbl_size > (model.mlx5 ? 11 : 7) ||
	    (!model.mlx5 && !is_one_range(attr->ind_tbl, 1u << attr->log_ind_tbl_size)))
		return fail(error ?: EINVAL);
	struct table *table = make(sizeof(*table));

	table->ibv.context = context;
	table->size = 1u << attr->log_ind_tbl_size;
	table->entries = calloc(table->size, sizeof(*table->entries));
	for (unsigned i = 0; i < table->size; i++)
		(table->entries[i] = (struct wq *)attr->ind_tbl[i])->users++;
	return &table->ibv;
}

int destroy_table(struct ibv_rwq_ind_table *ibv)
{
	struct table *table = (struct table *)ibv;
	LOCKED;

	if (table->users)
		return EBUSY;
	for (unsigned i = 0; i < table->size; i++)
		table->entries[i]->users--;
	free(table->entries);
	unmake(table);
	return 0;
}
