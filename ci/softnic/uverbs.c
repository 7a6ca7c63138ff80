/* The ioctl interface: a command's attributes, and which function carries it out (core/uverbs_ioctl.c). */
#include "model.h"

#include <rdma/mlx5_user_ioctl_cmds.h>

static struct ib_uverbs_ioctl_hdr *command;

static struct ib_uverbs_attr *attribute(unsigned id)
{
	for (unsigned i = 0; i < command->num_attrs; i++)
		if (command->attrs[i].attr_id == id)
			return &command->attrs[i];
	return NULL;
}

bool has_attribute(unsigned id)
{
	return attribute(id);
}

/* A constant, a handle or a descriptor. One that is absent is 0. */
uint64_t number_attribute(unsigned id)
{
	return has_attribute(id) ? attribute(id)->data : 0;
}

/* Up to eight bytes are in the attribute itself. */
const void *bytes_attribute(unsigned id, size_t *len)
{
	struct ib_uverbs_attr *found = attribute(id);

	*len = found ? found->len : 0;
	return !found ? "" : *len <= sizeof(found->data) ? (void *)&found->data : (void *)found->data;
}

/* A shorter value is continued with zeros. */
void read_attribute(unsigned id, void *value, size_t size)
{
	size_t len;
	const void *bytes = bytes_attribute(id, &len);

	memcpy(memset(value, 0, size), bytes, len < size ? len : size);
}

/* Where the output goes, cleared. */
void *output_attribute(unsigned id, size_t *len)
{
	static char nowhere;
	struct ib_uverbs_attr *found = attribute(id);

	*len = found ? found->len : 0;
	if (!found)
		return &nowhere;
	found->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
	return memset((void *)found->data, 0, *len);
}

void write_attribute(unsigned id, const void *value, size_t size)
{
	size_t len;
	void *out = output_attribute(id, &len);

	memcpy(out, value, len < size ? len : size);
}

void set_handle_attribute(unsigned id, uint64_t handle)
{
	attribute(id)->data = handle;
}

/* The commands that have no method of their own, by the name that a failure is known by. */
static int invoke_write(struct context *context)
{
	enum { EX = IB_USER_VERBS_CMD_FLAG_EXTENDED };
	static const struct { uint32_t number; const char *name; int (*run)(struct context *); } commands[] = {
		{ IB_USER_VERBS_CMD_QUERY_DEVICE, "ibv_query_device", query_device },
		{ EX | IB_USER_VERBS_EX_CMD_QUERY_DEVICE, "ibv_query_device_ex", query_device },
		{ IB_USER_VERBS_CMD_ALLOC_PD, "ibv_alloc_pd", alloc_pd },
		{ IB_USER_VERBS_CMD_REG_MR, "ibv_reg_mr", reg_mr },
		{ IB_USER_VERBS_CMD_CREATE_AH, "ibv_create_ah", create_ah },
		{ IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, "ibv_create_comp_channel", create_comp_channel },
		{ IB_USER_VERBS_CMD_MODIFY_QP, "ibv_modify_qp", modify_qp },
		{ IB_USER_VERBS_CMD_QUERY_QP, "ibv_query_qp", query_qp },
		{ EX | IB_USER_VERBS_EX_CMD_MODIFY_WQ, "ibv_modify_wq", modify_wq },
		{ EX | IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL, "ibv_create_rwq_ind_table", create_table },
		{ EX | IB_USER_VERBS_EX_CMD_CREATE_FLOW, "ibv_create_flow", create_flow },
	};

	/* This is how the library asks whether the method exists (`has_ioctl_write` in libibverbs/device.c). */
	if (!has_attribute(UVERBS_ATTR_CORE_IN))
		return ENOSPC;
	for (size_t i = 0; i < LENGTH(commands); i++)
		if (commands[i].number == (uint32_t)number_attribute(UVERBS_ATTR_WRITE_CMD))
			return !context->is_allocated ? EINVAL : refusal(commands[i].name, context) ?: commands[i].run(context);
	return EOPNOTSUPP;
}

/* This works on a device that is gone too (`rdma_lookup_get_uobject` in core/rdma_core.c). Each such method has the
 * handle as its first attribute, and the counts of events that were read as its second. */
static int destroy(struct context *context, enum kind kind, unsigned first_id)
{
	struct object *object = context->objects[kind];

	while (object && object->handle != number_attribute(first_id))
		object = object->next;
	if (!object || object->users)
		return object ? EBUSY : ENOENT;
	catch_up();
	unsigned read = object->events ? object->events - withdraw_events(context->events, object->user_handle) : 0;

	if (kind == cq_kind) {
		struct cq *cq = (struct cq *)object;

		WRITE(first_id + 1, struct ib_uverbs_destroy_cq_resp, cq->completion_events - withdraw_events(cq->channel, object->user_handle), read);
	} else {
		WRITE(first_id + 1, uint32_t, read);
	}
	unmake(object);
	return 0;
}

int run_ioctl(struct context *context, struct ib_uverbs_ioctl_hdr *header)
{
	static const struct { unsigned object, method; const char *name; int (*run)(struct context *); } methods[] = {
		{ UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, "ibv_open_device", get_context },
		{ UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT, "ibv_import_device", mlx5_query_context },
		{ UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT, "ibv_query_port", query_port },
		{ UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY, "ibv_query_gid", query_gid },
		{ UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE, "ibv_query_gid_table", query_gid_table },
		{ UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC, NULL, alloc_async_file },
		{ UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE, NULL, invoke_write },
		{ UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, "ibv_create_cq", create_cq },
		{ UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE, "ibv_create_qp", create_qp },
		{ UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_CREATE, "ibv_create_wq", create_wq },
		{ UVERBS_OBJECT_FLOW_ACTION, MLX5_IB_METHOD_FLOW_ACTION_CREATE_MODIFY_HEADER, "mlx5dv_create_flow_action_modify_header", create_modification },
		{ UVERBS_OBJECT_FLOW_ACTION, MLX5_IB_METHOD_FLOW_ACTION_CREATE_PACKET_REFORMAT, "mlx5dv_create_flow_action_packet_reformat", create_reformat },
		{ MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC, "mlx5_alloc_dyn_uar", alloc_uar },
		{ MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER, "mlx5dv_devx_general_cmd", devx_general },
		{ MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG, "mlx5dv_devx_umem_reg", devx_reg_umem },
		{ MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE, "mlx5dv_devx_obj_create", devx_create },
		{ MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_MODIFY, "mlx5dv_devx_obj_modify", devx_modify },
		{ MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_QUERY, "mlx5dv_devx_obj_query", devx_query },
	};
	static const struct { unsigned object, method; enum kind kind; } destructors[] = {
		{ UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY, pd_kind },
		{ UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY, mr_kind },
		{ UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY, ah_kind },
		{ UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY, cq_kind },
		{ UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY, qp_kind },
		{ UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_DESTROY, wq_kind },
		{ UVERBS_OBJECT_RWQ_IND_TBL, UVERBS_METHOD_RWQ_IND_TBL_DESTROY, table_kind },
		{ UVERBS_OBJECT_FLOW, UVERBS_METHOD_FLOW_DESTROY, flow_kind },
		{ UVERBS_OBJECT_FLOW_ACTION, UVERBS_METHOD_FLOW_ACTION_DESTROY, rewrite_kind },
		{ MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY, uar_kind },
		{ MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG, umem_kind },
		{ MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_DESTROY, qp_kind },
	};
	unsigned driver_space = header->object_id & UVERBS_ID_NS_MASK;

	command = header;
	if (driver_space && !model.mlx5)
		return EPROTONOSUPPORT;
	for (size_t i = 0; i < LENGTH(destructors); i++)
		if (destructors[i].object == header->object_id && destructors[i].method == header->method_id)
			return destroy(context, destructors[i].kind, driver_space);
	for (size_t i = 0; i < LENGTH(methods); i++)
		if (methods[i].object == header->object_id && methods[i].method == header->method_id)
			return (methods[i].name ? refusal(methods[i].name, context) : 0) ?: methods[i].run(context);
	return EPROTONOSUPPORT;
}
