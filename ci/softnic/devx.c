/* DevX: the firmware's commands for queue pairs, and the memory and doorbells that they name.
 *
 * Each field that is understood is cleared as it is read, and a command with any bit left is refused. */
#include "model.h"

#include <infiniband/mlx5dv.h>

enum { QUERY_CAPS = 0x100, CREATE = 0x500, TO_INIT = 0x502, TO_RTR = 0x503, TO_RTS = 0x504, TO_ERROR = 0x507, TO_RESET = 0x50a, QUERY = 0x50b };
enum { BAD_OPCODE = 2, BAD_PARAMETER = 3, BAD_RESOURCE = 5, BAD_STATE = 0x10, BAD_INPUT_LEN = 0x50, BAD_OUTPUT_LEN = 0x51 };
enum { SHORT = 16, LONG = 272, CAPS = 4112, CONTEXT = 192, PAGE = 4096, CURRENT_ROCE = 9 };

struct umem { struct mlx5dv_devx_umem dv; struct umem *next; struct context *context; uint8_t *start; size_t size; int users; };
struct uar { struct mlx5dv_devx_uar dv; struct uar *next; struct context *context; int users; };
struct mlx5dv_devx_obj { struct qp *qp; struct umem *memory[2]; struct uar *uar; };

static struct umem *umems;
static struct uar *uars;
static uint8_t command[LONG];

static uint64_t take(unsigned offset, unsigned bits)
{
	uint64_t value = 0;

	for (unsigned bit = offset; bit < offset + bits; bit++) {
		value = value << 1 | (command[bit / 8] >> (7 - bit % 8) & 1);
		command[bit / 8] &= ~(0x80 >> bit % 8);
	}
	return value;
}

static bool all_taken(void)
{
	static const uint8_t zeros[LONG];

	return !memcmp(command, zeros, LONG);
}

/* Starts on a command. Returns a status. */
static int begin(const void *in, size_t in_len, void *out, size_t out_len, unsigned *opcode)
{
	memset(out, 0, out_len);
	memcpy(memset(command, 0, LONG), in, in_len < LONG ? in_len : LONG);
	*opcode = take(0, 16);
	if (model.next_status)
		return __atomic_exchange_n(&model.next_status, 0, __ATOMIC_RELAXED);
	if (in_len != (*opcode >= CREATE && *opcode <= TO_RTS ? LONG : SHORT))
		return BAD_INPUT_LEN;
	return out_len != (*opcode == QUERY ? LONG : *opcode == QUERY_CAPS ? CAPS : SHORT) ? BAD_OUTPUT_LEN : 0;
}

static int reply(uint8_t *out, int status)
{
	uint32_t syndrome = htobe32(status ? 0x50f700 + status : 0);

	out[0] = status;
	memcpy(out + 4, &syndrome, 4);
	return status ? EREMOTEIO : 0;
}

static int unavailable(const char *call, struct ibv_context *context)
{
	return refusal(call, context) ?: context_of(context)->devx ? 0 : EOPNOTSUPP;
}

EXPORT struct ibv_context *mlx5dv_open_device(struct ibv_device *device, struct mlx5dv_context_attr *attr)
{
	LOCKED;
	int error = refusal("mlx5dv_open_device", NULL) ?: attr->comp_mask || attr->flags > 1 ? EINVAL : !model.mlx5 || (attr->flags && model.no_devx) ? EOPNOTSUPP : 0;
	struct ibv_context *context = error ? fail(error) : open_context(device);

	if (context)
		context_of(context)->devx = attr->flags;
	return context;
}

/* The second device's queue pairs have only the real-time clock, and the others' only the free-running one. */
static bool is_real_time(const struct context *context)
{
	return context->device->index == 1;
}

EXPORT int mlx5dv_devx_general_cmd(struct ibv_context *context, const void *in, size_t in_len, void *out, size_t out_len)
{
	unsigned opcode;
	LOCKED;
	int error = unavailable("mlx5dv_devx_general_cmd", context) ?:
		    reply(out, begin(in, in_len, out, out_len, &opcode) ?: opcode != QUERY_CAPS ? BAD_OPCODE : take(48, 16) == CURRENT_ROCE && all_taken() ? 0 : BAD_PARAMETER);

	if (!error)
		((uint8_t *)out)[19] = 0xfc | is_real_time(context_of(context));
	return error;
}

EXPORT struct mlx5dv_devx_umem *mlx5dv_devx_umem_reg(struct ibv_context *context, void *start, size_t size, uint32_t access)
{
	LOCKED;
	int error = unavailable("mlx5dv_devx_umem_reg", context) ?: model.low_memlock ? ENOMEM : access != IBV_ACCESS_LOCAL_WRITE ? EINVAL : !is_mapped(start, size) ? EFAULT : 0;

	if (error)
		return fail(error);
	struct umem *umem = make(sizeof(*umem));

	*umem = (struct umem){ { new_handle() << 8 }, NULL, context_of(context), start, size, 0 };
	LINK(umems, umem);
	return &umem->dv;
}

EXPORT int mlx5dv_devx_umem_dereg(struct mlx5dv_devx_umem *dv)
{
	struct umem *umem = (struct umem *)dv;
	LOCKED;

	if (!is_mapped(umem->start, umem->size))
		complain("a umem was unmapped before it was deregistered");
	if (umem->users)
		return EBUSY;
	UNLINK(umems, umem);
	unmake(umem);
	return 0;
}

EXPORT struct mlx5dv_devx_uar *mlx5dv_devx_alloc_uar(struct ibv_context *context, uint32_t kind)
{
	LOCKED;
	int error = unavailable("mlx5dv_devx_alloc_uar", context) ?: kind > 1 || (!kind && model.no_blueflame) ? EOPNOTSUPP : 0;

	if (error)
		return fail(error);
	struct uar *uar = make(sizeof(*uar));
	uint8_t *page = calloc(1, PAGE);

	*uar = (struct uar){ { page + 0x800, page, new_handle(), 0, 0 }, NULL, context_of(context), 0 };
	LINK(uars, uar);
	return &uar->dv;
}

EXPORT void mlx5dv_devx_free_uar(struct mlx5dv_devx_uar *dv)
{
	struct uar *uar = (struct uar *)dv;
	LOCKED;

	if (uar->users)
		return complain("a UAR was freed before its queue pair");
	UNLINK(uars, uar);
	free(uar->dv.base_addr);
	unmake(uar);
}

#define FIND(type, list, condition) ({ type *found = NULL; EACH(type, item, list) if (condition) found = item; found; })

/* The `len` bytes at `offset` in a umem, if they are all there, aligned, and zero. */
static uint8_t *fresh_memory(const struct umem *umem, uint64_t offset, size_t len, unsigned alignment)
{
	if (offset > umem->size || len > umem->size - offset || (uintptr_t)(umem->start + offset) % alignment)
		return NULL;
	for (size_t i = 0; i < len; i++)
		if (umem->start[offset + i])
			return NULL;
	return umem->start + offset;
}

static struct cq *take_cq(struct context *context, unsigned offset)
{
	uint32_t number = take(CONTEXT + offset, 24);

	return FIND(struct cq, context->cqs, item->ibv.handle == number && item->direct.entries);
}

static int create(struct context *context, struct mlx5dv_devx_obj *object)
{
	uint32_t domain = take(CONTEXT + 40, 24), receive_type = take(CONTEXT + 1381, 3);
	bool sends = !take(CONTEXT + 80, 1), receives = receive_type == 0;
	struct pd *pd = FIND(struct pd, context->pds, item->ibv.handle == domain);

	take(CONTEXT + 136, 24);
	if (take(CONTEXT + 88, 2) != is_real_time(context) || (!receives && receive_type != 3))
		return BAD_PARAMETER;
	if (!sends && !receives)
		return !pd ? BAD_RESOURCE : !all_taken() ? BAD_PARAMETER : !(object->qp = make_devx_qp(pd, NULL, NULL));

	uint32_t page = take(CONTEXT + 104, 24), ring_id = take(2112, 32), record_id = take(CONTEXT + 1824, 32);
	unsigned blocks = sends ? 1 << take(CONTEXT + 81, 4) : 0, requests = receives ? 1 << take(CONTEXT + 73, 4) : 0;
	unsigned stride = receives ? 16 << take(CONTEXT + 77, 3) : 0;
	struct cq *sent = sends ? take_cq(context, 1000) : NULL, *received = receives ? take_cq(context, 1256) : NULL;

	object->uar = FIND(struct uar, uars, item->context == context && item->dv.page_id == page);
	object->memory[0] = FIND(struct umem, umems, item->context == context && item->dv.umem_id == ring_id);
	object->memory[1] = FIND(struct umem, umems, item->context == context && item->dv.umem_id == record_id);
	if (!pd || !object->uar || !object->memory[0] || !object->memory[1] || sends != !!sent || receives != !!received)
		return BAD_RESOURCE;
	uint8_t *rings = fresh_memory(object->memory[0], take(2048, 64), requests * stride + blocks * 64, PAGE);
	uint8_t *record = fresh_memory(object->memory[1], take(CONTEXT + 1280, 64), 8, 64);
	bool overlap = record + 8 > rings && record < rings + requests * stride + blocks * 64;

	if (!rings || !record || overlap || stride > 512 || (sends && requests * stride % 64) || take(CONTEXT + 19, 2) != 3 ||
	    !take(2144, 1) || !take(CONTEXT + 1667, 1) || !all_taken())
		return BAD_PARAMETER;
	object->qp = make_devx_qp(pd, sent, received);
	object->qp->cap = (struct ibv_qp_cap){ .max_send_wr = blocks, .max_recv_wr = requests };
	if (receives)
		ring_go_direct(&object->qp->rq, rings, requests, stride, (uint32_t *)record, NULL);
	if (sends)
		ring_go_direct(&object->qp->sq, rings + requests * stride, blocks, 64, (uint32_t *)record + 1, object->uar->dv.reg_addr);
	object->uar->users++, object->memory[0]->users++, object->memory[1]->users++;
	return 0;
}

EXPORT struct mlx5dv_devx_obj *mlx5dv_devx_obj_create(struct ibv_context *context, const void *in, size_t in_len, void *out, size_t out_len)
{
	struct mlx5dv_devx_obj object = { 0 };
	unsigned opcode;
	LOCKED;
	int error = unavailable("mlx5dv_devx_obj_create", context) ?:
		    reply(out, begin(in, in_len, out, out_len, &opcode) ?: opcode != CREATE ? BAD_OPCODE : create(context_of(context), &object));

	if (error)
		return fail(error);
	uint32_t number = htobe32(object.qp->ibv.qp_num);

	memcpy((uint8_t *)out + 8, &number, 4);
	return memcpy(make(sizeof(object)), &object, sizeof(object));
}

/* Reads the attributes of a step forward, and says whether they are those of a force-loopback pair. */
static bool take_attributes(unsigned opcode, struct ibv_qp_attr *attr)
{
	if (opcode == TO_INIT) {
		attr->qp_access_flags = (take(CONTEXT + 1168, 1) ? IBV_ACCESS_REMOTE_READ : 0) | (take(CONTEXT + 1169, 1) ? IBV_ACCESS_REMOTE_WRITE : 0);
		return take(CONTEXT + 488, 8) == 1 && take(CONTEXT + 19, 2) == 3;
	}
	if (opcode == TO_RTR) {
		attr->dest_qp_num = take(CONTEXT + 168, 24);
		attr->path_mtu = take(CONTEXT + 64, 3);
		attr->min_rnr_timer = take(CONTEXT + 1187, 5);
		return take(CONTEXT + 192, 1) && take(CONTEXT + 488, 8) == 1 && take(CONTEXT + 67, 5) == 30 && attr->path_mtu >= 1 && attr->path_mtu <= 5;
	}
	if (opcode == TO_RTS) {
		attr->timeout = take(CONTEXT + 256, 5);
		attr->retry_cnt = take(CONTEXT + 909, 3);
		attr->rnr_retry = take(CONTEXT + 912, 3);
	}
	return true;
}

static int modify(struct qp *qp, unsigned opcode)
{
	enum ibv_qp_state to = opcode == TO_ERROR ? IBV_QPS_ERR : opcode == TO_RESET ? IBV_QPS_RESET : opcode - TO_INIT + IBV_QPS_INIT;
	struct ibv_qp_attr attr = qp->attr;

	if (opcode != TO_ERROR && opcode != TO_RESET && (opcode < TO_INIT || opcode > TO_RTS))
		return BAD_OPCODE;
	if (take(72, 24) != qp->ibv.qp_num)
		return BAD_RESOURCE;
	if (!take_attributes(opcode, &attr) || !all_taken())
		return BAD_PARAMETER;
	if (to == IBV_QPS_ERR ? qp->ibv.state == IBV_QPS_RESET : to != IBV_QPS_RESET && to != qp->ibv.state + 1)
		return BAD_STATE;
	catch_up();
	qp->attr = attr;
	enter_state(qp, to);
	return 0;
}

EXPORT int mlx5dv_devx_obj_modify(struct mlx5dv_devx_obj *object, const void *in, size_t in_len, void *out, size_t out_len)
{
	unsigned opcode;
	LOCKED;

	return refusal("mlx5dv_devx_obj_modify", object->qp->ibv.context) ?: reply(out, begin(in, in_len, out, out_len, &opcode) ?: modify(object->qp, opcode));
}

EXPORT int mlx5dv_devx_obj_query(struct mlx5dv_devx_obj *object, const void *in, size_t in_len, void *out, size_t out_len)
{
	unsigned opcode;
	LOCKED;
	int error = refusal("mlx5dv_devx_obj_query", object->qp->ibv.context) ?:
		    reply(out, begin(in, in_len, out, out_len, &opcode) ?: opcode != QUERY ? BAD_OPCODE : take(72, 24) != object->qp->ibv.qp_num ? BAD_RESOURCE : all_taken() ? 0 : BAD_PARAMETER);

	/* The firmware numbers these states as verbs does. */
	if (!error)
		((uint8_t *)out)[CONTEXT / 8] = object->qp->ibv.state << 4;
	return error;
}

EXPORT int mlx5dv_devx_obj_destroy(struct mlx5dv_devx_obj *object)
{
	LOCKED;
	if (object->uar)
		object->uar->users--, object->memory[0]->users--, object->memory[1]->users--;
	destroy_qp(object->qp);
	unmake(object);
	return 0;
}
