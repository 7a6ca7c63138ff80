/* Listing, opening and querying devices, and their asynchronous events. */
#include "model.h"

#include <fcntl.h>

struct device devices[MAX_DEVICES];
int device_count;

struct context *context_of(struct ibv_context *context)
{
	return OWNER(struct context, verbs.context, context);
}

static void add_device(const char *wire)
{
	struct device *device = &devices[device_count];

	*device = (struct device){ .index = device_count++, .socket = -1 };
	device->ibv.node_type = IBV_NODE_CA;
	device->ibv.transport_type = IBV_TRANSPORT_IB;
	snprintf(device->ibv.name, sizeof(device->ibv.name), "soft%d", device->index);
	snprintf(device->wire, sizeof(device->wire), "%s", wire);
	sysfs_add(device);
}

static void discover(void)
{
	char *wires = strdupa(getenv("SOFTNIC_WIRES") ?: "");

	configure();
	for (char *wire; device_count < MAX_DEVICES && (wire = strtok_r(wires, " ", &wires));)
		add_device(wire);
	if (!device_count)
		add_device("");
}

EXPORT struct ibv_device **ibv_get_device_list(int *count)
{
	LOCKED;
	if (!device_count)
		discover();
	int error = refusal("ibv_get_device_list", NULL), found = 0;

	if (error)
		return fail(error);
	struct ibv_device **list = make((MAX_DEVICES + 1) * sizeof(*list));

	for (int i = 0; i < device_count && !model.no_device; i++)
		if (!devices[i].removed)
			list[found++] = &devices[i].ibv;
	if (count)
		*count = found;
	return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list)
{
	LOCKED;
	unmake(list);
}

EXPORT __be64 ibv_get_device_guid(struct ibv_device *device)
{
	return htobe64(0x00504dfffe000000 + OWNER(struct device, ibv, device)->index);
}

EXPORT int ibv_get_device_index(struct ibv_device *device)
{
	return OWNER(struct device, ibv, device)->index;
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *out, size_t size)
{
	struct ibv_device_attr_ex all = {
		.orig_attr = {
			.fw_ver = "0.0.0-model",
			.node_guid = ibv_get_device_guid(context->device),
			.max_mr_size = UINT64_MAX,
			.vendor_id = model.other_vendor ? 0xffffff : 0x02c9,
			.vendor_part_id = model.connectx5 ? 4119 : model.mlx5 ? 4117 : 4103,
			.max_qp = 1 << 16, .max_cq = 1 << 16, .max_mr = 1 << 16, .max_pd = 1 << 16,
			.max_qp_wr = MAX_WR, .max_sge = MAX_SGE, .max_cqe = MAX_CQE,
			.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16,
			.device_cap_flags = IBV_DEVICE_RAW_IP_CSUM | (model.no_steering ? 0 : IBV_DEVICE_MANAGED_FLOW_STEERING),
			.phys_port_cnt = 1,
		},
		.rss_caps = {
			.supported_qpts = 1 << IBV_QPT_RAW_PACKET,
			.max_rwq_indirection_tables = 1 << 16,
			.max_rwq_indirection_table_size = model.mlx5 ? MAX_TABLE : 128,
			.rx_hash_fields_mask = 0xff,
			.rx_hash_function = IBV_RX_HASH_FUNC_TOEPLITZ,
		},
		.raw_packet_caps = model.mlx5 ? IBV_RAW_PACKET_CAP_CVLAN_STRIPPING : 0,
		.max_wq_type_rq = 1 << 16,
		.phys_port_cnt_ex = 1,
	};
	LOCKED;
	int error = refusal("ibv_query_device_ex", context);

	if (error || (input && input->comp_mask))
		return error ?: EINVAL;
	if (model.efa)
		describe_efa(&all);
	memcpy(out, &all, size < sizeof(all) ? size : sizeof(all));
	return 0;
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *out)
{
	return query_device_ex(context, NULL, (struct ibv_device_attr_ex *)out, sizeof(*out));
}

unsigned packet_size(void)
{
	return model.efa ? 4096 : 1024;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *out, size_t size)
{
	LOCKED;
	/* EFA says that it is active whatever happens. */
	bool up = model.efa || context_of(context)->device->link_up;
	struct ibv_port_attr all = {
		.state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
		.max_mtu = IBV_MTU_4096, .active_mtu = __builtin_ctz(packet_size() / 128),
		.gid_tbl_len = 1, .pkey_tbl_len = 1, .max_msg_sz = model.efa ? EFA_MAX_MESSAGE : MAX_FRAME,
		.active_width = 1, .active_speed = 4, .phys_state = up ? 5 : 3,
		.link_layer = model.efa ? IBV_LINK_LAYER_UNSPECIFIED : model.infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
	};
	int error = refusal("ibv_query_port", context);

	if (error || port != 1)
		return error ?: EINVAL;
	memcpy(out, &all, size < sizeof(all) ? size : sizeof(all));
	return 0;
}

EXPORT int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
	return query_port(context, port, (struct ibv_port_attr *)out, offsetof(struct ibv_port_attr, port_cap_flags2));
}

union ibv_gid gid_of(struct device *device)
{
	return (union ibv_gid){ .global = { htobe64(0xfe80ULL << 48), ibv_get_device_guid(&device->ibv) } };
}

/* Neither RoCE nor EFA has LIDs, so a path needs a GID. */
bool is_valid_path(const struct ibv_ah_attr *path)
{
	return path->is_global && path->port_num == 1 && path->grh.sgid_index == 0;
}

EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	*gid = gid_of(context_of(context)->device);
	return port == 1 && index == 0 ? 0 : -1;
}

EXPORT int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
	if (port != 1 || index || flags || size < sizeof(*entry))
		return EINVAL;
	*entry = (struct ibv_gid_entry){ gid_of(context_of(context)->device), 0, 1, model.efa ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V1, 0 };
	return 0;
}

/* Private to rdma-core, whose tools call it. Type 0 is RoCE v1. */
EXPORT int ibv_query_gid_type(struct ibv_context *context __attribute__((unused)), uint8_t port, unsigned index, int *type)
{
	*type = 0;
	return port == 1 && index == 0 ? 0 : -1;
}

struct ibv_context *open_context(struct ibv_device *ibv)
{
	struct device *device = OWNER(struct device, ibv, ibv);
	int error = device->removed ? ENODEV : plug(device);

	if (error)
		return fail(error);
	struct context *context = make(sizeof(*context));

	if (pipe2(context->event_pipe, O_CLOEXEC))
		abort();
	context->device = device;
	context->next_wq_number = 0x100;
	context->verbs = (struct verbs_context){
		.sz = sizeof(struct verbs_context),
		.query_port = query_port, .query_device_ex = query_device_ex,
		.create_qp_ex = create_qp_ex,
		.create_wq = create_wq, .modify_wq = modify_wq, .destroy_wq = destroy_wq,
		.create_rwq_ind_table = create_table, .destroy_rwq_ind_table = destroy_table,
		.ibv_create_flow = create_flow, .ibv_destroy_flow = destroy_flow,
		.context = {
			.device = ibv,
			.ops = { .poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send, .post_recv = post_recv },
			.cmd_fd = -1, .async_fd = context->event_pipe[0], .num_comp_vectors = 1,
			.abi_compat = __VERBS_ABI_IS_EXTENDED,
		},
	};
	LINK(device->contexts, context);
	return &context->verbs.context;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	LOCKED;
	int error = refusal("ibv_open_device", NULL);

	return error ? fail(error) : open_context(device);
}

EXPORT int ibv_close_device(struct ibv_context *ibv)
{
	struct context *context = context_of(ibv);
	LOCKED;

	/* The kernel would clean up after it. We leave its objects to be reported. */
	UNLINK(context->device->contexts, context);
	unplug(context->device);
	close(context->event_pipe[0]);
	close(context->event_pipe[1]);
	if (!context->children)
		unmake(context);
	return 0;
}

void raise_event(struct context *context, enum ibv_event_type type, void *element)
{
	struct ibv_async_event event = { .element.qp = element, .event_type = type };

	if (model.efa && type != IBV_EVENT_DEVICE_FATAL)
		return;
	if (!element)
		event.element.port_num = 1;
	if (write(context->event_pipe[1], &event, sizeof(event)) != sizeof(event))
		abort();
}

void raise_port_event(struct device *device, enum ibv_event_type type)
{
	EACH(struct context, context, device->contexts)
		raise_event(context, type, NULL);
}

EXPORT int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	if (read(context->async_fd, event, sizeof(*event)) != sizeof(*event))
		return -1;
	LOCKED;
	/* An event that is never acknowledged shows as a leak. */
	model.objects++;
	return 0;
}

EXPORT void ibv_ack_async_event(struct ibv_async_event *event __attribute__((unused)))
{
	LOCKED;
	model.objects--;
}
